"""Works out a profile's `nodeSelector` from the scheduling settings around the plugin's container."""

import json
from collections.abc import Iterator

from devledger.cli.gdp.places import Place, walk_mappings

_POD_KEYS = {"containers", "image", "args", "command"}


def derive_node_selector(place: Place, warnings: list[str]) -> dict[str, str]:
    """Returns the labels of the nodes on which the plugin ran. It adds a warning for what labels cannot express."""
    # The pod's own selector replaces the release's default, unless the chart is told to merge them.
    selectors = [value for value in _find_pod_settings(place, "nodeSelector") if isinstance(value, dict)]
    if "merge" not in _find_pod_settings(place, "defaultPodOptionsStrategy"):
        selectors = selectors[:1]
    labels = {}
    for selector in reversed(selectors):  # The nearest comes last, and wins.
        for key, value in selector.items():
            labels[str(key)] = _format_label_value(value)

    if affinity_terms := next(_find_pod_settings(place, "nodeSelectorTerms"), None):
        affinity_labels = _translate_affinity(affinity_terms)
        if affinity_labels is None:
            warnings.append(
                "the node affinity is left out, since a profile selects by exact labels; check nodeSelector"
            )
        else:
            labels.update(affinity_labels)
    elif node := next(_find_pod_settings(place, "nodeName"), None):
        warnings.append(f"the plugin ran on {node} alone, which the profile does not say; check nodeSelector")
    return labels


def _find_pod_settings(container: Place, key: str) -> Iterator[object]:
    """Yields the values of a pod's setting, nearest first: its own controller's, and then the release's default.

    It skips whatever describes a pod of its own, so that it never takes another controller's setting.
    """
    for place in container.walk_outwards():
        searched = {name: value for name, value in place.mapping.items() if name == key or not _describes_pod(value)}
        for mapping in walk_mappings(searched):
            if mapping.get(key):
                yield mapping[key]


def _describes_pod(value: object) -> bool:
    return any(not _POD_KEYS.isdisjoint(mapping) for mapping in walk_mappings(value))


def _format_label_value(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        return value
    return json.dumps(value, default=str)


def _translate_affinity(terms: object) -> dict[str, str] | None:
    """Returns the labels that say the same as a node affinity's terms, or None if no labels can.

    That takes a single term in which each expression requires a single value.
    """
    match terms:
        case [{"matchExpressions": list(expressions), **other_fields}] if not other_fields:
            labels = {}
            for expression in expressions:
                match expression:
                    case {"key": str(key), "operator": "In", "values": [value]}:
                        labels[key] = _format_label_value(value)
                    case _:
                        return None
            return labels
    return None
