"""Explains an empty answer whose filter has a name that does not exist, as after a typing mistake.

The message lists the names that do exist. They come from what the user may read anyway, so a tenant is told only the
names in its own holds.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from devledger.api.wording import format_short_list
from devledger.cluster import kinds
from devledger.cluster.errors import ForbiddenError
from devledger.history.filters import Filter
from devledger.history.known_names import KnownNames, NameCollector
from devledger.queries.census import Census, Scope, read_census
from devledger.queries.past import HistoryQuery, HistorySource, run_with_history_source
from devledger.queries.query import Answer
from devledger.queries.reader import Reader

T = TypeVar("T")

_NAMES_SHOWN = 8


class UnknownName(NamedTuple):
    message: str
    is_certain: bool
    """False if the name may exist where the user may not look. The empty answer is then a valid one."""


def _describe_unknown_name(what: str, name: str, existing: Collection[str]) -> str:
    def measure_similarity(candidate: str) -> float:
        return SequenceMatcher(None, name[:100].lower(), candidate[:100].lower()).ratio()

    nearest_first = sorted(existing, key=measure_similarity, reverse=True)
    choices = f"these exist: {format_short_list(nearest_first, _NAMES_SHOWN)}" if existing else "none is known"
    return f'no {what} matches "{name}"; {choices}'


def _find_unknown_device_name(wanted: Filter, known: KnownNames) -> UnknownName | None:
    """Checks the filter's node, resource and model."""
    scope = f" in the holds of {known.only_namespace}" if known.only_namespace else ""
    if wanted.node and wanted.node not in known.nodes:
        message = _describe_unknown_name(f"node{scope}", wanted.node, known.nodes)
    elif wanted.resource and wanted.resource not in known.resources:
        message = _describe_unknown_name(f"resource{scope}", wanted.resource, known.resources)
    elif wanted.model and not any(wanted.admits_model(model) for model in known.models):
        message = _describe_unknown_name(f"model{scope}", wanted.model, known.models)
    else:
        return None
    return UnknownName(message, is_certain=known.only_namespace is None)


def _find_namespace_without_holds(wanted: Filter, known: KnownNames) -> UnknownName | None:
    """Such a namespace may well exist. A tenant's own needs no check, since the tenant has been let into it."""
    if not wanted.namespace or known.only_namespace or wanted.namespace in known.namespaces:
        return None
    message = _describe_unknown_name("namespace with holds", wanted.namespace, known.namespaces)
    return UnknownName(message, is_certain=False)


def find_unknown_name(wanted: Filter, known: KnownNames) -> UnknownName | None:
    """Returns a name of the filter that is not among the known ones."""
    return _find_unknown_device_name(wanted, known) or _find_namespace_without_holds(wanted, known)


async def find_unknown_name_in_cluster(
    cluster: Reader, wanted: Filter, past_names: KnownNames | None = None
) -> UnknownName | None:
    """Like `find_unknown_name`, but a name also exists if the cluster has it at present, perhaps without any hold."""
    if past_names and past_names.only_namespace:
        return find_unknown_name(wanted, past_names)

    collector = NameCollector()
    if past_names:
        collector.add_names(past_names)
    if wanted.namespace and wanted.namespace not in collector.namespaces:
        existing_namespaces = await _list_namespaces(cluster)
        collector.namespaces.update(existing_namespaces)
        if existing_namespaces and wanted.namespace not in existing_namespaces:
            message = _describe_unknown_name("namespace", wanted.namespace, collector.build().namespaces)
            return UnknownName(message, is_certain=True)
    if not find_unknown_name(wanted, collector.build()):
        return None

    # Reading the inventories is slow, so it comes last.
    try:
        census = await read_census(cluster, Scope(wanted.namespace))
    except ForbiddenError:
        census = Census()
    _add_names_of_census(collector, census)
    known = collector.build(None if past_names else census.namespace)
    unknown = find_unknown_name(wanted, known)
    has_read_inventories = bool(census.statuses)
    return unknown and unknown._replace(is_certain=unknown.is_certain and has_read_inventories)


async def _list_namespaces(cluster: Reader) -> list[str]:
    """The result is empty only if the user may not list them."""
    try:
        return [namespace["metadata"]["name"] async for namespace in cluster.items(kinds.NAMESPACES)]
    except ForbiddenError:
        return []


def _add_names_of_census(collector: NameCollector, census: Census) -> None:
    collector.nodes.update(census.statuses)
    for record in census.records:
        collector.add_record(record)
    for node, row in census.devices:
        collector.add_node(node, [row])


@dataclass(frozen=True)
class WithNameCheck(Generic[T]):
    """Runs a query about the past. If its answer is empty, `why_empty` tells of any name that does not exist."""

    query: HistoryQuery[T]

    async def answer(self, cluster: Reader) -> Answer[T]:
        work = partial(self.answer_from_source, cluster=cluster)
        return await run_with_history_source(cluster, self.query.read_filter, work, everywhere=self.query.everywhere)

    async def answer_from_source(self, past: HistorySource, cluster: Reader | None = None) -> Answer[T]:
        answer = await self.query.answer_from_source(past)
        wanted = self.query.wanted
        if answer.rows or not (wanted.namespace or wanted.node or wanted.resource or wanted.model):
            return answer

        known = await past.tier.names(wanted.namespace or past.namespace)
        known = known.replace(only_namespace=known.only_namespace or past.namespace)
        if cluster:
            unknown = await find_unknown_name_in_cluster(cluster, wanted, known)
        else:
            unknown = find_unknown_name(wanted, known)
        if unknown is None or not (answer.found or unknown.is_certain):
            return answer
        return replace(answer, found=not unknown.is_certain, why_empty=unknown.message)
