"""Reads the pod that `explain -f` asks about, from a Pod or from the template of a workload."""

from difflib import get_close_matches
from typing import NamedTuple

from devledger.api import names
from devledger.api.core import Pod
from devledger.api.documents import describe_path, parse, read_documents
from devledger.api.errors import InputError
from devledger.api.model import Json
from devledger.api.wording import format_short_list
from devledger.cli.output import say
from devledger.placement.pins import ORDINAL_KEYS, read_pod_pin
from devledger.placement.spelling import find_unknown_keys


class _PodManifest(NamedTuple):
    body: Json
    first_ordinal: int | None
    """The ordinal of the workload's first replica, or None if its replicas are not numbered."""


def read_pod_file(path: str, name: str | None, ordinal: int | None = None) -> Pod:
    """Returns the file's only pod, or the one called `name`. `ordinal` picks a replica of a StatefulSet or Job."""
    where = describe_path(path)
    pods = []
    for document in read_documents(path):
        manifest = _find_pod_manifest(document)
        if manifest:
            pod = parse(Pod, manifest.body, where)
            pods.append(_label_with_ordinal(pod, manifest.first_ordinal if ordinal is None else ordinal))

    pod = _choose_pod(pods, name, where)
    try:
        read_pod_pin(pod)  # An invalid pin is an error in the file, and not a reason why the pod does not fit.
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    _warn_about_misspelt_pins(pod, where)
    return pod


def _find_pod_manifest(document: Json) -> _PodManifest | None:
    """Descends through `template` and `jobTemplate` to the first spec with containers, whatever the object's kind."""
    body: object = document
    first_ordinal = None
    while isinstance(body, dict):
        spec = body.get("spec")
        if not isinstance(spec, dict):
            break
        if body.get("kind") == "StatefulSet" or spec.get("completionMode") == "Indexed":
            first_ordinal = _get_first_ordinal(spec)
        if spec.get("containers"):
            return _PodManifest(_inherit_name(body, document), first_ordinal)
        body = spec.get("template") or spec.get("jobTemplate")
    return None


def _get_first_ordinal(workload_spec: Json) -> int:
    ordinals = workload_spec.get("ordinals")
    if not isinstance(ordinals, dict):
        return 0
    return ordinals.get("start") or 0


def _inherit_name(template: Json, workload: Json) -> Json:
    """Gives a pod template the name and namespace of its workload, unless it has its own."""
    metadata = template.get("metadata") or {}
    workload_metadata = workload.get("metadata")
    if isinstance(metadata, dict) and isinstance(workload_metadata, dict):
        metadata = {"name": workload_metadata.get("name"), "namespace": workload_metadata.get("namespace")} | metadata
    return template | {"metadata": metadata}


def _label_with_ordinal(pod: Pod, ordinal: int | None) -> Pod:
    if ordinal is None:
        return pod
    return pod.replace(labels=pod.labels | {ORDINAL_KEYS[0]: str(ordinal)})


def _choose_pod(pods: list[Pod], name: str | None, where: str) -> Pod:
    matches = [pod for pod in pods if name is None or pod.name == name]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise InputError(f"{where}: has several pods; name one of {format_short_list([pod.name for pod in matches])}")
    if name:
        raise InputError(f'{where}: has no pod named "{name}"')
    raise InputError(f"{where}: has no pod: no object has spec.containers")


def _warn_about_misspelt_pins(pod: Pod, where: str) -> None:
    """Warns about annotations that resemble a pin, apart from those that placement reports itself."""
    handled_keys = {*names.POD_ANNOTATIONS, *find_unknown_keys(pod.annotations)}
    for key in pod.annotations.keys() - handled_keys:
        # The key is shortened because comparing long strings is slow.
        similar_pins = get_close_matches(key[:100], names.PIN_ANNOTATIONS, n=1, cutoff=0.8)
        if similar_pins:
            say(f"{where}: the annotation {key} is not a pin; did you mean {similar_pins[0]}?")
