"""Finds the holds that a text names, by trying each way in which the commands take a name.

The answer also has the latest holds. page/search.js looks for parts of names in those, and in the fleet's devices.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from devledger.api.errors import InputError
from devledger.api.model import Json
from devledger.api.packed import PackedSequence, pack
from devledger.history.filters import Filter
from devledger.history.owners import KUBECTL_NAMES_BY_KIND, POD_KIND_NAMES, expand_owner
from devledger.history.records import HoldRecord
from devledger.queries.archive import ArchiveClient
from devledger.queries.past import HistorySource
from devledger.queries.query import Answer
from devledger.web.answers import Params, answer_to_json

# How many of the latest holds are read for each meaning of the text, and to look for a part of a name.
_LIMIT_IN_ARCHIVE = 500
_LIMIT_IN_MEMORY = 5000
_LIMIT_ON_REQUEST = 10_000


async def answer_search(past: HistorySource, wanted: Filter, params: Params) -> Json:
    """Returns the exact matches as `rows`, and the `latest` holds. With `more=true` it reads further back."""
    text = params.get("q", "").strip()
    limit = _LIMIT_IN_MEMORY
    if isinstance(past.tier, ArchiveClient):
        limit = _LIMIT_IN_ARCHIVE
        past = replace(past, tier=past.tier.with_brief_coverage())
    if params.get("more") == "true":
        limit = _LIMIT_ON_REQUEST
    wanted = wanted.replace(namespace=wanted.namespace or past.namespace)

    meanings = await _list_meanings(past, wanted, text)
    matches: dict[tuple[str, str], bytes] = {}
    for meaning in meanings:
        if len(matches) < limit:
            for hold in await past.tier.holds(meaning, limit):
                matches[hold.node, hold.pod_uid] = pack(hold)
    latest = await past.tier.holds(wanted, limit)

    named_devices = next((meaning.devices for meaning in meanings if meaning.devices), ())
    gaps = await past.find_gaps(wanted.replace(devices=named_devices))
    answer = Answer(PackedSequence(HoldRecord, list(matches.values())), gaps, source=past.source)
    return answer_to_json(answer) | {
        "latest": answer_to_json(Answer(latest))["rows"],
        "limit": limit,
        "kinds": list_kinds_by_spelling(),
    }


def list_kinds_by_spelling() -> dict[str, str]:
    """Returns the kinds by kubectl's names for them, so that the page reads `deploy/web` as the commands do."""
    kind_by_spelling = dict.fromkeys(POD_KIND_NAMES, "Pod")
    for kind, spellings in KUBECTL_NAMES_BY_KIND.items():
        kind_by_spelling |= dict.fromkeys(spellings, kind)
    return kind_by_spelling


async def _list_meanings(past: HistorySource, wanted: Filter, text: str) -> list[Filter]:
    """Returns a filter for each thing that the text may name, the most specific first."""
    if not text:
        return []
    meanings = list(_iter_workload_meanings(wanted, text))
    namespace, slash, name = text.partition("/")
    if namespace and name and wanted.namespace in (None, namespace):
        meanings += _iter_workload_meanings(wanted.replace(namespace=namespace), name)
    # A name of many devices is refused as ambiguous. The page lists those devices, and each leads to its holds.
    with suppress(InputError):
        if device := await past.resolve_filter(wanted.replace(devices=(text,))):
            meanings.append(device)
    if not slash:
        meanings.append(wanted.replace(node=text))
    if not slash and wanted.namespace is None:
        meanings.append(wanted.replace(namespace=text))
    return meanings


def _iter_workload_meanings(wanted: Filter, text: str) -> Iterator[Filter]:
    kind, slash, name = text.rpartition("/")
    if not slash or kind.lower() in POD_KIND_NAMES:
        yield wanted.replace(pod=name)
    if kind.lower() not in POD_KIND_NAMES:
        yield wanted.replace(owners=expand_owner(text))
