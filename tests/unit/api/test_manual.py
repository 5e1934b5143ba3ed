import re
from pathlib import Path

import pytest

from devledger.api import limits, reasons
from devledger.api.status import ChangeType

DOCS = Path(__file__).parents[3] / "docs"
ENUMS = [each for each in vars(reasons).values() if getattr(each, "__module__", None) == reasons.__name__]


@pytest.mark.parametrize("enum", [*ENUMS, ChangeType], ids=lambda enum: enum.__name__)
def test_every_reason_is_in_the_troubleshooting_page(enum):
    explained = set(re.findall(r"`(\w+)`", (DOCS / "troubleshooting.md").read_text()))
    assert {member.value for member in enum} - explained == set()


@pytest.mark.parametrize("name", [name for name in vars(limits) if name.isupper()])
def test_every_limit_is_in_the_table_of_limits(name):
    value = getattr(limits, name)
    assert f"| {f'{value // 2**20} MiB' if name.endswith('_BYTES') else f'{value:,}'} |" in (
        (DOCS / "limits.md").read_text()
    )
