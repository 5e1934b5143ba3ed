"""Writes YAML in which every parser reads a string as a string."""

import re
from collections.abc import Iterable

import yaml

# PyYAML quotes only the strings that it would itself read as numbers or booleans. kubectl and YAML 1.2 parsers read
# more of them that way, such as 1e3, 0o7, 0890 and y.
_AMBIGUOUS_STRING = re.compile(r"[-+.0-9].*|[0-9a-f]{4}|[yYnN]")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        """Writes a repeated value in full each time, and not as a YAML anchor and alias."""
        return True


def _represent_string(dumper: yaml.SafeDumper, text: str) -> yaml.ScalarNode:
    needs_quotes = _AMBIGUOUS_STRING.fullmatch(text) or not text.isprintable()
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style='"' if needs_quotes else None)


_Dumper.add_representer(str, _represent_string)


def to_yaml(documents: Iterable[object], *, unicode: bool = False) -> str:
    """Keeps the order of keys. Characters outside ASCII are escaped unless `unicode` is set."""
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, allow_unicode=unicode, width=120)
