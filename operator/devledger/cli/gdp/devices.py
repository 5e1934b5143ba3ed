"""Translates one device of generic-device-plugin into the groups of a devledger resource.

The plugin's releases have accepted a device in three forms, each of which may also be given as text:

    name,/dev/a,/dev/b                      the earliest
    {type: name, paths: [...], count: 2}    an early one
    {name: name, groups: [...]}             the current one

The first two are converted to the third. The file was loaded verbatim, so its numbers and booleans arrive as text.
"""

import re
from collections.abc import Collection

from devledger.api.documents import Loader
from devledger.api.errors import InputError
from devledger.api.model import Json
from devledger.cli.gdp.search import COMMA_FORM, normalise_keys

_PATH_FIELDS = ("path", "mountPath", "type", "permissions", "readOnly", "limit", "optional")
_TRUE_WORDS = ("true", "yes", "on", "y")
_FALSE_WORDS = ("false", "no", "off", "n")
_WHOLE_NUMBER = re.compile(r"(?P<digits>[0-9]{1,9})(\.0*)?")
_USB_ID = re.compile(r"(?:0x)?(?P<digits>[0-9a-f]{1,4})")


class DeviceTranslator:
    """Translates what the plugin really does with a device, and warns of each setting that the plugin ignores.

    In every method, `where` is the path to the value within the plugin's settings, for messages.
    """

    def __init__(self, file: str, loader: Loader) -> None:
        self.file = file
        self.warnings: list[str] = []
        self.saw_early_form = False
        """Whether any device was in one of the two earlier forms."""
        self._loader = loader

    def translate_device(self, device: object, where: str) -> tuple[str, list[Json]]:
        """Returns the device's name, and those of its groups that are not empty."""
        fields = self._read_fields(self._convert_to_current_form(device, where), ("name", "groups"), where)
        if "name" not in fields:
            raise self._make_error(f"{where}.name", "is required")
        name = self._read_text(fields["name"], f"{where}.name")
        groups = []
        for position, value in enumerate(self._read_list(fields.get("groups", []), f"{name}: groups")):
            if group := self._translate_group(value, f"{name}: groups[{position}]"):
                groups.append(group)
        return name, groups

    def _convert_to_current_form(self, device: object, where: str) -> object:
        if isinstance(device, str):
            device = self._parse_device_text(device, where)
        if not isinstance(device, dict):
            return device
        fields = normalise_keys(device)
        is_early_form = "type" in fields and "name" not in fields
        if not is_early_form:
            return device

        self.saw_early_form = True
        groups = fields.get("groups")
        if not groups:
            # Each entry of `paths` is a group: either one path, or a list of them.
            groups = []
            for entry in self._read_list(fields.get("paths", []), f"{where}.paths"):
                paths = entry if isinstance(entry, list) else [entry]
                groups.append({"paths": paths, "count": fields.get("count")})
        return {"name": fields["type"], "groups": groups}

    def _parse_device_text(self, text: str, where: str) -> Json:
        if COMMA_FORM.fullmatch(text):
            name, *paths = text.split(",")
            return {"type": name, "paths": [path for path in paths if path.strip()]}
        documents = self._loader.parse_documents(text, f"{self.file}: {where}")
        if len(documents) != 1:
            raise self._make_error(where, "must describe exactly one device")
        return documents[0]

    def _translate_group(self, value: object, where: str) -> Json | None:
        """Returns None, with a warning, for a group that has no devices."""
        fields = self._read_fields(value, ("paths", "usb", "count"), where)
        paths = self._read_list(fields.get("paths", []), f"{where}.paths")
        usb_matches = self._read_list(fields.get("usb", []), f"{where}.usb")
        if paths and usb_matches:
            raise self._make_error(where, "has both `paths` and `usb`, which the plugin refuses too")
        if not paths and not usb_matches:
            if "count" in fields:
                problem = "`count` has no effect there, outside its group; move it beside `paths` or `usb`"
            else:
                problem = "is empty, and is left out"
            self.warnings.append(f"{where}: {problem}")
            return None

        group: Json = {}
        if paths:
            group["paths"] = [self._translate_path(path, f"{where}.paths[{index}]") for index, path in enumerate(paths)]
        else:
            group["usb"] = [self._translate_usb(usb, f"{where}.usb[{index}]") for index, usb in enumerate(usb_matches)]
            group["bundle"] = True  # The plugin makes one device of all that a USB group matches.
        count = self._read_count(fields.get("count", 1), f"{where}.count")
        if count > 1:
            group["count"] = count
        return group

    def _translate_path(self, value: object, where: str) -> Json:
        if isinstance(value, str):
            value = {"path": value}
        path: Json = {}
        for name, field in self._read_fields(value, _PATH_FIELDS, where).items():
            if name == "limit":
                path[name] = self._read_count(field, f"{where}.{name}")
            elif name in ("readOnly", "optional"):
                path[name] = self._read_boolean(field, f"{where}.{name}")
            elif text := self._read_text(field, f"{where}.{name}"):
                path[name] = text
        return path

    def _translate_usb(self, value: object, where: str) -> Json:
        fields = self._read_fields(value, ("vendor", "product", "serial"), where)
        usb = {name: self._read_text(field, f"{where}.{name}") for name, field in fields.items()}
        for name in ("vendor", "product"):
            usb_id = _USB_ID.fullmatch(usb.get(name, "").lower())
            if usb_id is None:
                raise self._make_error(f"{where}.{name}", 'must be four hexadecimal digits, like "10c4"')
            usb[name] = usb_id["digits"].zfill(4)
        return usb

    def _read_fields(self, value: object, known_names: Collection[str], where: str) -> Json:
        """Returns the known fields that are not empty, spelled as in `known_names`. It warns of any other field."""
        if not isinstance(value, dict):
            raise self._make_error(where, "must be a mapping")
        given = normalise_keys(value)
        unknown_keys = given.keys() - {name.lower() for name in known_names}
        for key in sorted(unknown_keys):
            advice = "; it belongs in a group, beside `paths` or `usb`" if key == "count" else ""
            self.warnings.append(f"{where}: `{key}` has no effect there, and is left out{advice}")

        fields = {}
        for name in known_names:
            field = given.get(name.lower(), "")
            if field != "":
                fields[name] = field
        return fields

    def _read_list(self, value: object, where: str) -> list[object]:
        if not isinstance(value, list):
            raise self._make_error(where, "must be a list")
        return value

    def _read_text(self, value: object, where: str) -> str:
        if isinstance(value, dict | list):
            raise self._make_error(where, "must be text")
        return str(value).strip()

    def _read_count(self, value: object, where: str) -> int:
        """Reads a `count` or a `limit`. The plugin takes 0 to mean the default, which is 1."""
        text = self._read_text(value, where)
        number = _WHOLE_NUMBER.fullmatch(text)
        if number is None:
            raise self._make_error(where, f"must be a whole number, not {text[:40]!r}")
        return int(number["digits"]) or 1

    def _read_boolean(self, value: object, where: str) -> bool:
        word = self._read_text(value, where).lower()
        if word not in _TRUE_WORDS and word not in _FALSE_WORDS:
            raise self._make_error(where, "must be true or false")
        return word in _TRUE_WORDS

    def _make_error(self, where: str, cause: str) -> InputError:
        return InputError(f"{self.file}: {where}: {cause}")
