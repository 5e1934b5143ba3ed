"""Finds the keys of a pin's selectors that no device has.

A device that lacks a key meets every `!=` term about it. So `modle!=*A100*` would exclude nothing, and the pod could
run on an A100 without anybody noticing. Such a term is refused if its key looks like a misspelling. Any other unknown
key gets a warning, since a node that joins later may have it.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from devledger.api.core import Pod
from devledger.devices.selector import STANDARD_KEYS, Term, guess_intended_key
from devledger.placement.nodes import NodeView
from devledger.placement.pins import Pin


class UnknownKey(NamedTuple):
    message: str
    is_refused: bool


def may_have_unknown_key(pin: Pin) -> bool:
    """Whether `find_unknown_keys` has anything to look up in the nodes."""
    return any(_list_doubtful_terms(pin))


def find_unknown_keys(pod: Pod, pin: Pin, nodes: Sequence[NodeView]) -> list[UnknownKey]:
    """Describes each term whose key no device of the pod's resources has. `nodes` must be all nodes of the cluster."""
    unknown_keys = []
    for annotation, term in _list_doubtful_terms(pin):
        if not pod.resources or any(term.key in keys for keys in _list_keys_by_pool(pod, nodes)):
            continue
        known_keys = set().union(*_list_keys_by_pool(pod, nodes))
        intended_key = guess_intended_key(term.key, known_keys)
        is_negated = term.operator == "!="
        effect = "excludes nothing" if is_negated else "matches nothing"
        advice = f"did you mean {intended_key}?" if intended_key else "`devledger devices -o yaml` shows the keys"
        message = f"annotation {annotation}: no device has {term.key[:80]}, so {term.text[:80]} {effect}; {advice}"
        unknown_keys.append(UnknownKey(message, is_refused=is_negated and intended_key is not None))
    return unknown_keys


def _list_doubtful_terms(pin: Pin) -> Iterator[tuple[str, Term]]:
    """Yields terms with their annotation. It skips those that can neither be misspelled nor pass unnoticed."""
    for selector_annotation in pin.selector_annotations:
        for term in selector_annotation.selector.terms:
            if term.operator == "!=" or term.key not in STANDARD_KEYS:
                yield selector_annotation.annotation, term


def _list_keys_by_pool(pod: Pod, nodes: Sequence[NodeView]) -> Iterator[set[str]]:
    """Yields, for each node and each of the pod's resources, the keys that some device has."""
    resources = pod.resources
    for view in nodes:
        for resource in resources & view.tables.keys():
            yield view.tables[resource].list_keys()
