"""What a tenant, who may read only one namespace, is told about the limits of its answers."""

from collections.abc import Iterable

from devledger.history.tier import Coverage, MissingPeriod


def redact_for_tenant(coverage: Coverage, own_label_keys: Iterable[str]) -> Coverage:
    """Keeps only the time from which answers are complete, and the keys of the tenant's own labels.

    Where and when holds were lost tells of other namespaces' work, and so do the keys of their labels.
    """
    lapses = []
    if coverage.lapses:
        lapses.append(MissingPeriod(until=max(lapse.until for lapse in coverage.lapses)))
    own_keys = sorted(own_label_keys)
    unrecorded_labels = {key: until for key, until in coverage.unrecorded_labels.items() if key in own_keys}
    return coverage.replace(lapses=lapses, copied_labels=own_keys, unrecorded_labels=unrecorded_labels)
