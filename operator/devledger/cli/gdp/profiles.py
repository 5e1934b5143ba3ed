"""Builds DeviceProfiles that serve the same devices as generic-device-plugin did, under the same kubelet IDs."""

import re

from devledger.api import names
from devledger.api.documents import Loader, parse
from devledger.api.errors import InputError
from devledger.api.model import Json
from devledger.api.spec import ProfileSpec, ResourceSpec
from devledger.cli.gdp.devices import DeviceTranslator
from devledger.cli.gdp.node_selector import derive_node_selector
from devledger.cli.gdp.places import get_object_name
from devledger.cli.gdp.search import Installation, find_installations
from devledger.devices import globs

DEFAULT_DOMAIN = "devic.es"
EARLIER_DOMAIN = "squat.ai"
_DEFAULT_PROFILE_NAME = "generic-device-plugin"
_DOMAIN = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")


def import_profiles(text: str, file: str, domain: str | None = None) -> tuple[list[Json], list[str]]:
    """Returns one profile for each distinct installation of the plugin in the text, and the warnings for the user.

    `file` is what messages call the text. `domain` replaces the domain that the text gives to the resources' names.
    """
    if domain is not None and not _DOMAIN.fullmatch(domain):
        raise InputError(f"--domain: {domain!r} must be a DNS name in lower case, like {DEFAULT_DOMAIN}")
    spec_by_name: dict[str, Json] = {}
    warnings: list[str] = []
    loader = Loader(verbatim=True)
    for installation in find_installations(text, file, loader):
        spec = _build_spec(installation, DeviceTranslator(file, loader), domain, warnings)
        if spec in spec_by_name.values():
            continue
        name = _derive_profile_name(installation)
        if name in spec_by_name:
            name = f"{name}-{len(spec_by_name) + 1}"
        spec_by_name[name] = spec

    profiles = [
        {"apiVersion": names.API_VERSION, "kind": "DeviceProfile", "metadata": {"name": name}, "spec": spec}
        for name, spec in spec_by_name.items()
    ]
    distinct_warnings = list(dict.fromkeys(warnings))
    return profiles, distinct_warnings


def _derive_profile_name(installation: Installation) -> str:
    object_name = get_object_name(installation.place.document).lower()[:200]
    return re.sub(r"[^a-z0-9]+", "-", object_name).strip("-") or _DEFAULT_PROFILE_NAME


def _build_spec(
    installation: Installation, translator: DeviceTranslator, domain_flag: str | None, warnings: list[str]
) -> Json:
    """Builds and validates the spec of one profile, and adds its warnings to `warnings`."""
    groups_by_device = _translate_devices(installation, translator)
    warnings += installation.warnings + translator.warnings
    if translator.saw_early_form:
        warnings.append("this form is an early release's, whose IDs may differ; drain each node before you switch")
    domain = _choose_domain(installation, domain_flag, translator.saw_early_form, warnings)

    resources = []
    for name, groups in groups_by_device.items():
        _disambiguate_ids(groups)
        resource = {"name": f"{domain}/{name}", "kubeletIDs": "GenericDevicePlugin", "groups": groups}
        where = f"{translator.file}: {name}"
        warnings += _check_paths(parse(ResourceSpec, resource, where), where)
        resources.append(resource)

    spec: Json = {}
    if node_selector := derive_node_selector(installation.place, warnings):
        spec["nodeSelector"] = node_selector
    spec["resources"] = resources
    parse(ProfileSpec, spec, translator.file)
    return spec


def _translate_devices(installation: Installation, translator: DeviceTranslator) -> dict[str, list[Json]]:
    """Returns the groups of each of the plugin's devices, by the device's name."""
    groups_by_device: dict[str, list[Json]] = {}
    for position, device in enumerate(installation.devices):
        name, groups = translator.translate_device(device, f"devices[{position}]")
        if not groups:
            translator.warnings.append(f"{name}: has no group with `paths` or `usb`, and is left out")
            continue
        if name in groups_by_device:
            translator.warnings.append(
                f"{name}: is listed twice, and its groups are joined; the plugin serves only one"
            )
        groups_by_device.setdefault(name, []).extend(groups)
    if not groups_by_device:
        raise InputError(f"{translator.file}: no device has a group with `paths` or `usb`; nothing to import")
    return groups_by_device


def _choose_domain(installation: Installation, domain_flag: str | None, is_early: bool, warnings: list[str]) -> str:
    """Takes --domain, or else the file's domain, or else the default of the release that the file seems to be for."""
    configured = (installation.domain or "").strip()
    if domain_flag:
        if configured and configured != domain_flag:
            warnings.append(f"--domain {domain_flag} replaces {configured}, so pods must ask for the new names")
        return domain_flag
    if configured:
        return configured

    if is_early:
        assumed = EARLIER_DOMAIN
        alternative = f"newer releases use {DEFAULT_DOMAIN}"
    else:
        assumed = DEFAULT_DOMAIN
        alternative = f"older releases used {EARLIER_DOMAIN}"
    warnings.append(f"no domain is given, so {assumed} is assumed; {alternative}, and --domain changes it")
    return assumed


def _disambiguate_ids(groups: list[Json]) -> None:
    """Gives an `id` to each group whose devices would otherwise get the same ID as those of an earlier group.

    The default ID comes from a group's main file, which groups may have in common, like a sound card's control node.
    """
    first_group_by_main_path: dict[str, Json] = {}
    for position, group in enumerate(groups):
        main_entry = _find_main_entry(group)
        if not main_entry:
            continue
        first_group = first_group_by_main_path.setdefault(main_entry.get("path", ""), group)
        if _list_paths(first_group) != _list_paths(group):
            group["id"] = f"{{name}}-group{position}"


def _find_main_entry(group: Json) -> Json | None:
    """Returns the first entry of `paths` that is required, and whose files are not shared among devices."""
    entries: list[Json] = group.get("paths", [])
    for entry in entries:
        if entry.get("limit", 1) == 1 and not entry.get("optional"):
            return entry
    return None


def _list_paths(group: Json) -> list[str | None]:
    return [entry.get("path") for entry in group["paths"]]


def _check_paths(resource: ResourceSpec, where: str) -> list[str]:
    """Raises InputError for an invalid glob, and returns a warning for each path that the agent must be allowed."""
    warnings = []
    for group in resource.groups:
        for entry in group.paths:
            try:
                globs.validate(entry.path)
            except globs.BadGlobError as error:
                raise InputError(f"{where}: {error}") from None
            fixed_part = globs.get_fixed_prefix(entry.path)
            if not globs.is_below(fixed_part, "/dev"):
                warnings.append(f"{entry.path} is outside /dev, so the agent needs --allow-path {fixed_part}")
    return warnings
