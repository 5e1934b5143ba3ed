"""Reads a pod's pin from its annotations.

A pin is everything that a pod says about which devices it accepts. Both devledger's annotations and their equivalents
in HAMi are read. This module only parses: `directory` and `rule` work out which devices a pin allows.
"""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from devledger.api import limits, names
from devledger.api.core import Pod
from devledger.api.errors import InputError
from devledger.devices.selector import Selector, Term, parse, parse_mebibytes
from devledger.placement.spelling import find_unknown_keys, guess_intended_key
from devledger.placement.topology import Together

ORDINAL_KEYS = ("apps.kubernetes.io/pod-index", "batch.kubernetes.io/job-completion-index")
"""The labels or annotations in which a StatefulSet or an Indexed Job gives a pod its ordinal."""

_HAMI_ID_LIST_KEY = re.compile(r"/(?P<negated>no-?)?use-.*uuid$")
_HAMI_MODEL_LIST_KEY = re.compile(r"/(?P<negated>no-?)?use-gputype$")
_HAMI_POLICY_KEY = "hami.io/gpu-scheduler-policy"
_HAMI_NUMA_KEY = "nvidia.com/numa-bind"

_NOT_IN_AN_ID = re.compile(r"""[\s"'*;]|^\[""")
"""Matches signs of a glob, a JSON list, or a list with another separator than the comma."""


@dataclass(frozen=True, slots=True)
class UseList:
    """An annotation that lists the only devices that the pod may get."""

    annotation: str
    entries: frozenset[str]
    """Each entry is a device ID, or `NODE/ID`."""


@dataclass(frozen=True, slots=True)
class SelectorAnnotation:
    """An annotation that chooses devices by their attributes."""

    annotation: str
    selector: Selector

    def find_affected_resources(self, requested: Collection[str]) -> Collection[str]:
        """Returns those of a pod's `requested` resources to which the selector applies.

        A `resource=` term, or the domain of HAMi's annotation, singles some out. If it singles out none, the selector
        applies to all of them.
        """
        if self.annotation == names.SELECT_ANNOTATION:
            singled_out = [resource for resource in requested if self.selector.matches_resource(resource)]
        else:
            singled_out = [resource for resource in requested if _get_domain(resource) == _get_domain(self.annotation)]
        return singled_out or requested


def _get_domain(qualified_name: str) -> str:
    domain, _, _ = qualified_name.partition("/")
    return domain


@dataclass(frozen=True, slots=True)
class Pin:
    """What a pod demands of its devices. `Pin()` demands nothing."""

    uses: tuple[UseList, ...] = ()
    """There is one list for each annotation, and all of them must hold."""
    avoid: frozenset[str] = frozenset()
    exclusive: bool = False
    selector_annotations: tuple[SelectorAnnotation, ...] = ()
    together: Together | None = None
    by_ordinal: tuple[frozenset[str], ...] = ()
    """A `use` list for each replica of the workload. `read_pod_pin` adds the pod's own list to `uses`."""
    memory_mib: int | None = None
    """How much of each device's memory the pod takes."""

    @property
    def entries(self) -> frozenset[str]:
        """The entries of the `avoid` list and of all `use` lists."""
        entries = self.avoid
        for use_list in self.uses:
            entries |= use_list.entries
        return entries

    def get_memory_share(self, resource: str, requested: Collection[str], shared: Collection[str]) -> int | None:
        """Returns the MiB that the pod takes of each device of `resource`, or None if it takes entire devices.

        `shared` are the resources that are shared by memory. If some of the pod's `requested` resources are among them,
        the amount applies only to those. If none is, it applies to all, so that the pin visibly fails.
        """
        if resource in shared or set(shared).isdisjoint(requested):
            return self.memory_mib
        return None


def read_pod_pin(pod: Pod) -> Pin | None:
    """Reads the pod's pin, including the `use` list for its ordinal. Raises `InputError` if the pin is invalid."""
    pin = read_pin(pod.annotations)
    if pin is None or not pin.by_ordinal:
        return pin
    ordinal = _read_ordinal(pod)
    # A replica past the last list gets an empty one, which allows no device.
    entries = pin.by_ordinal[ordinal] if ordinal < len(pin.by_ordinal) else frozenset()
    own_list = UseList(f"{names.ORDINAL_ANNOTATION} for replica {ordinal}", entries)
    return replace(pin, uses=(*pin.uses, own_list))


def _read_ordinal(pod: Pod) -> int:
    metadata = pod.annotations | pod.labels
    for key in ORDINAL_KEYS:
        if re.fullmatch("[0-9]{1,10}", metadata.get(key, "")):
            return int(metadata[key])
    raise InputError(
        f"annotation {names.ORDINAL_ANNOTATION}: is for the pods of a StatefulSet or an Indexed Job, "
        f"and this one has no label {ORDINAL_KEYS[0]}"
    )


def read_pin(annotations: Mapping[str, str]) -> Pin | None:
    """Parses the annotations. Returns None if they constrain nothing, and raises `InputError` if one is invalid.

    This does not apply `use-by-ordinal`, so use `read_pod_pin` to learn which devices a pod may get.
    """
    _reject_misspelled_keys(annotations)
    uses: list[UseList] = []
    avoid: set[str] = set()
    selections: list[SelectorAnnotation] = []
    for key, value in sorted(annotations.items()):
        hami_id_list = _HAMI_ID_LIST_KEY.search(key)
        if key == names.AVOID_ANNOTATION or (hami_id_list and hami_id_list["negated"]):
            avoid |= _parse_avoid_list(key, value)
        elif key == names.USE_ANNOTATION or hami_id_list:
            if entries := _parse_list(key, value):
                uses.append(UseList(key, entries))
        else:
            selector = _parse_selector(key, value)
            if selector and selector.terms:
                selections.append(SelectorAnnotation(key, selector))

    pin = Pin(
        uses=tuple(uses),
        avoid=frozenset(avoid),
        exclusive=_read_exclusive(annotations),
        selector_annotations=tuple(selections),
        together=_read_together(annotations),
        by_ordinal=_read_lists_by_ordinal(annotations),
        memory_mib=_read_memory_mib(annotations),
    )
    return None if pin == Pin() else pin


def _reject_misspelled_keys(annotations: Mapping[str, str]) -> None:
    for unknown_key in find_unknown_keys(annotations):
        if intended_key := guess_intended_key(unknown_key):
            raise InputError(f"annotation {unknown_key}: is not a known annotation; did you mean {intended_key}?")


def _parse_list(key: str, value: str) -> frozenset[str]:
    """Splits a comma-separated list, and drops blank entries."""
    if len(value) > limits.PIN_LENGTH:
        raise InputError(f"annotation {key}: has {len(value)} characters, and a pin may have {limits.PIN_LENGTH}")
    entries = [part.strip() for part in value.split(",")]
    return frozenset(entry for entry in entries if entry)


def _parse_avoid_list(key: str, value: str) -> frozenset[str]:
    """Parses an `avoid` list, which is checked more strictly than a `use` list.

    A glob, or a list without commas, matches no device. With `use` the pod then waits and says why. With `avoid` it
    would run, perhaps on the device that it should avoid, and nobody would notice.
    """
    entries = _parse_list(key, value)
    for entry in sorted(entries):
        if not entry.isprintable() or _NOT_IN_AN_ID.search(entry):
            raise InputError(f"annotation {key}: {entry[:80]!a} is not a device ID; list complete IDs, with commas")
    return entries


def _parse_selector(key: str, value: str) -> Selector | None:
    """Parses the annotation if it is one that holds a selector."""
    if hami_model_list := _HAMI_MODEL_LIST_KEY.search(key):
        return _parse_hami_model_list(key, value, negated=bool(hami_model_list["negated"]))
    if key != names.SELECT_ANNOTATION:
        return None
    try:
        return parse(value)
    except InputError as error:
        raise InputError(f"annotation {key}: {error}") from None


def _parse_hami_model_list(key: str, value: str, *, negated: bool) -> Selector | None:
    """Translates `A100,H100` into `model=*A100*|*H100*`, because HAMi matches any part of a model's name."""
    models = sorted(_parse_list(key, value))
    if len(value) > limits.SELECTOR_LENGTH or not all(model.isprintable() for model in models):
        raise InputError(f"annotation {key}: {value[:80]!a} is not a list of models; write one like A100,H100")
    if not models:
        return None
    operator = "!=" if negated else "="
    globs = tuple(f"*{model}*" for model in models)
    term = Term(f"model{operator}{'|'.join(globs)}", "model", operator, globs)
    return Selector((term,))


def _read_exclusive(annotations: Mapping[str, str]) -> bool:
    value = annotations.get(names.EXCLUSIVE_ANNOTATION, "").strip()
    if value.lower() not in ("true", "false", ""):
        raise InputError(f'annotation {names.EXCLUSIVE_ANNOTATION}: must be "true" or "false", not {value[:80]!a}')
    hami_policies = re.findall(r"\w+", annotations.get(_HAMI_POLICY_KEY, "").lower())
    return value.lower() == "true" or "mutex" in hami_policies


def _read_together(annotations: Mapping[str, str]) -> Together | None:
    key = names.TOGETHER_ANNOTATION
    value = annotations.get(key, "").strip()
    if value.lower() not in ("", *Together):
        raise InputError(f'annotation {key}: must be "island" or "numa", not {value[:80]!a}')
    together = Together(value.lower()) if value else None

    # HAMi reads every value as false for which Go's ParseBool does not return true.
    hami_binds_numa = annotations.get(_HAMI_NUMA_KEY, "").strip().lower() in ("true", "t", "1")
    if not hami_binds_numa:
        return together
    if together is Together.ISLAND:
        raise InputError(f"annotation {key}: says island, and {_HAMI_NUMA_KEY} says numa; keep one")
    return Together.NUMA


def _read_lists_by_ordinal(annotations: Mapping[str, str]) -> tuple[frozenset[str], ...]:
    """Reads the `use` lists of all replicas, which are separated by semicolons."""
    key = names.ORDINAL_ANNOTATION
    value = annotations.get(key, "")
    if not _parse_list(key, value):
        return ()
    lists = []
    for ordinal, text in enumerate(value.strip().removesuffix(";").split(";")):
        entries = _parse_list(key, text)
        if not entries:
            raise InputError(f"annotation {key}: the list for replica {ordinal} is empty")
        lists.append(entries)
    return tuple(lists)


def _read_memory_mib(annotations: Mapping[str, str]) -> int | None:
    key = names.MEMORY_ANNOTATION
    value = annotations.get(key, "").strip()
    if not value:
        return None
    try:
        memory_mib = math.ceil(parse_mebibytes(value))
    except InputError as error:
        raise InputError(f"annotation {key}: {error}") from None
    if memory_mib == 0:
        raise InputError(f"annotation {key}: must be more than 0; to take the entire device, leave it out")
    return memory_mib
