"""Finds generic-device-plugin's settings wherever a file has them: in arguments, variables or a config file.

Charts lay out their values as they like, so the search goes by shape and not by path. It looks at every mapping in the
file, and picks out those that look like a container of the plugin and those that look like its config file. It then
works out which container reads which config file. Each result is one `Installation`.
"""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import yaml

from devledger.api import limits
from devledger.api.documents import LimitError, Loader
from devledger.api.errors import InputError
from devledger.api.model import Json
from devledger.cli.gdp.places import Place, get_object_name, walk_mappings, walk_places

COMMA_FORM = re.compile(r"\s*[-\w]+\s*,\s*/.*", re.DOTALL)
"""A device as the plugin's earliest releases took it: `name,/path,/path`."""

_PLUGIN_NAME = "generic-device-plugin"
_CONTAINER_KEYS = {"command", "args", "extraArgs", "env", "image"}
_FLAG = re.compile(r"--?(?P<name>device|domain)(?:[=\s](?P<value>.*))?", re.DOTALL)
_FLAG_WITHIN_SCRIPT = re.compile(r"\s--(device|domain)\b")
_VARIABLE_REFERENCE = re.compile(r"\$\((?P<name>\w+)\)")
_DEVICE_AS_TEXT = re.compile(r"""\b(groups|paths)["']?\s*:""", re.IGNORECASE)


@dataclass
class _Settings:
    """What one container or one config file says."""

    place: Place
    devices: list[object]
    domain: str | None
    names_plugin: bool = False
    """Whether it is a container whose image or command has the plugin's name."""


@dataclass
class Installation:
    """One installation of the plugin, with the settings that take effect in it."""

    place: Place
    devices: list[object]
    """The devices as the file has them, each as a mapping or as text."""
    domain: str | None
    warnings: list[str] = field(default_factory=list)


def normalise_keys(mapping: Json) -> Json:
    """Lowers the keys and drops nulls, because the plugin reads keys in any case and takes a null for no field."""
    return {str(key).lower(): value for key, value in mapping.items() if value is not None}


def find_installations(text: str, where: str, loader: Loader) -> list[Installation]:
    """Returns the installations that the file describes. It raises InputError if there is none."""
    containers = []
    configs = []
    for place in list(walk_places(loader.parse_documents(text, where), where, loader)):
        if container := _read_container(place):
            containers.append(container)
        if config := _read_config_file(place):
            configs.append(config)
    if len(containers) + len(configs) > limits.GDP_SETTINGS:
        raise LimitError(f"{where}: configures the plugin in more than the limit of {limits.GDP_SETTINGS} places")

    installations = []
    for container in containers:
        if container.devices:
            installations.append(Installation(container.place, container.devices, container.domain))
    for config in configs:
        _apply_config_file(config, _find_readers(config, containers, configs), installations)

    if not installations:
        if any(container.names_plugin for container in containers):
            raise InputError(f"{where}: its config file or ConfigMap is not in this file; nothing to import")
        raise InputError(f"{where}: found no `devices` list and no --device argument; nothing to import")
    # A dump of a namespace has the DaemonSet's pods too, each tied to one node. They count only if nothing else does.
    without_pods = [installation for installation in installations if not _is_owned_pod(installation.place.document)]
    return without_pods or installations


def _is_owned_pod(document: Json) -> bool:
    metadata = document.get("metadata")
    return document.get("kind") == "Pod" and isinstance(metadata, dict) and "ownerReferences" in metadata


def _read_container(place: Place) -> _Settings | None:
    """Returns the plugin's settings in a mapping that looks like a container, or None if it has none."""
    container = place.mapping
    if _CONTAINER_KEYS.isdisjoint(container):
        return None
    variables = _read_variables(container)
    flags = _read_flags(container, variables)
    # A flag overrides a variable, and the last --domain overrides earlier ones.
    devices = flags["device"] or [variables[name] for name in ("DEVICE", "DEVICES") if name in variables]
    domain = flags["domain"][-1] if flags["domain"] else variables.get("DOMAIN")

    names_plugin = _PLUGIN_NAME in f"{container.get('image')} {container.get('command')}"
    has_plugin_syntax = any(_DEVICE_AS_TEXT.search(device) or COMMA_FORM.fullmatch(device) for device in devices)
    if not names_plugin and not has_plugin_syntax:
        devices = []  # Other programs have a flag --device too.
    if not devices and not domain and not names_plugin:
        return None
    return _Settings(place, list(devices), domain, names_plugin)


def _read_variables(container: Json) -> dict[str, str]:
    """Reads `env`, which is a list in a manifest and often a mapping in a chart's values."""
    env = container.get("env")
    if isinstance(env, list):
        env = {str(entry.get("name")): entry.get("value") for entry in env if isinstance(entry, dict)}
    if not isinstance(env, dict):
        return {}
    return {name: value for name, value in env.items() if isinstance(value, str)}


def _read_flags(container: Json, variables: dict[str, str]) -> dict[str, list[str]]:
    """Returns all values of --device and of --domain, by the flag's name."""
    flags: dict[str, list[str]] = {"device": [], "domain": []}
    arguments = _list_arguments(container, variables)
    for argument in arguments:
        if flag := _FLAG.fullmatch(argument):
            value = flag["value"]
            if value is None:
                value = next(arguments, "")
            flags[flag["name"]].append(value)
    return flags


def _list_arguments(container: Json, variables: dict[str, str]) -> Iterator[str]:
    """Yields the words of the container's command line, with `$(NAME)` replaced and shell scripts split."""
    for key in ("command", "args", "extraArgs"):
        arguments = container.get(key)
        if isinstance(arguments, str):
            arguments = _split_script(arguments)
        if not isinstance(arguments, list):
            continue
        for argument in arguments:
            if isinstance(argument, dict):  # A device that was written as YAML, without quotes around it.
                yield yaml.safe_dump(argument)
                continue
            text = _VARIABLE_REFERENCE.sub(lambda match: variables.get(match["name"], match[0]), str(argument))
            is_script = not _FLAG.fullmatch(text) and _FLAG_WITHIN_SCRIPT.search(text)
            if is_script:
                yield from _split_script(text)
            else:
                yield text


def _split_script(script: str) -> list[str]:
    try:
        return shlex.split(script.replace("\\\n", " "))
    except ValueError:
        return []


def _read_config_file(place: Place) -> _Settings | None:
    """Returns the settings in a mapping that looks like the plugin's config file, or None for any other."""
    fields = normalise_keys(place.mapping)
    devices = fields.get("devices", fields.get("device"))
    if not isinstance(devices, list) or not any(_looks_like_device(device) for device in devices):
        return None
    domain = str(fields["domain"]) if fields.get("domain") else None
    return _Settings(place, devices, domain)


def _looks_like_device(value: object) -> bool:
    if isinstance(value, dict):
        return "groups" in normalise_keys(value)
    return _DEVICE_AS_TEXT.search(str(value)) is not None


def _find_readers(config: _Settings, containers: Sequence[_Settings], configs: Sequence[_Settings]) -> list[_Settings]:
    """Returns the containers that read this config file, which is one of `configs`."""
    readers = [container for container in containers if _is_reader(container.place, config.place, configs)]
    if readers or len(configs) > 1:
        return readers
    # Kustomize and Helm rename ConfigMaps, so the only config file belongs to the plugin that has no other settings.
    return [container for container in containers if container.names_plugin and not container.devices]


def _is_reader(container: Place, config: Place, configs: Sequence[_Settings]) -> bool:
    if container.document is not config.document:
        return _has_config_map_volume(container.document, get_object_name(config.document))

    # Both are in the values of one Helm release. Of several config files there, a container reads those whose keys
    # it, or its controller's volumes, mention most.
    mentioned_words = _collect_mentioned_words(container)
    scores = {}
    for candidate in configs:
        if candidate.place.document is config.document:
            scores[candidate.place] = _count_mentioned_keys(candidate.place, mentioned_words)
    return scores[config] == max(scores.values())


def _has_config_map_volume(document: Json, config_map_name: str) -> bool:
    for mapping in walk_mappings(document):
        volume_source = mapping.get("configMap")
        if isinstance(volume_source, dict) and volume_source.get("name") == config_map_name:
            return True
    return False


def _collect_mentioned_words(container: Place) -> set[str]:
    """Returns the words in the container, in the keys that lead to it, and in its controller's volumes."""
    mentions: list[object] = [container.mapping, *container.keys]
    for place in container.walk_outwards():
        for volume in walk_mappings(place.mapping):
            mounts_by_controller = volume.get("advancedMounts")
            if not isinstance(mounts_by_controller, dict):
                continue
            for controller in container.keys.intersection(mounts_by_controller):
                mentions += [volume.get("identifier"), volume.get("name"), mounts_by_controller[controller]]
    return set(re.findall(r"[-.\w]+", str(mentions)))


def _count_mentioned_keys(config: Place, words: set[str]) -> int:
    """Counts the keys that lead to the config file and are mentioned, perhaps after a prefix like `release-`."""
    count = 0
    for key in config.keys:
        if any(word == key or word.endswith(f"-{key}") for word in words):
            count += 1
    return count


def _apply_config_file(config: _Settings, readers: Sequence[_Settings], installations: list[Installation]) -> None:
    """Adds an installation for each container that runs with this config file, or one for the file alone.

    A container that has --device arguments has an installation already, and takes only the domain from the file.
    """
    if not readers:
        installations.append(Installation(config.place, config.devices, config.domain))
        return
    plugin_readers = [reader for reader in readers if reader.names_plugin or reader.devices]
    for reader in plugin_readers or readers:
        # A chart may spread one container's settings over several levels of its values.
        levels = [other for other in readers if _is_nested(reader.place, other.place)]
        levels_with_devices = [level for level in levels if level.devices]
        if levels_with_devices:
            place = levels_with_devices[0].place
            existing = next(installation for installation in installations if installation.place is place)
            existing.domain = existing.domain or config.domain
            existing.warnings.append("the config file's devices are left out, since --device arguments override them")
        else:
            domains = [level.domain for level in (reader, *levels) if level.domain]
            domain = domains[0] if domains else config.domain
            installations.append(Installation(reader.place, config.devices, domain))


def _is_nested(first: Place, second: Place) -> bool:
    return first.is_within(second) or second.is_within(first)
