import pytest

from devledger.archive.settings import ArchiveSettings
from devledger.runtime import settings


def load(*flags):
    return settings.load(ArchiveSettings, "devledger archive", list(flags))


@pytest.mark.parametrize(("flags", "days"), [([], 365), (["--retention=90d"], 90), (["--retention=999999d"], 18250)])
def test_the_retention_is_a_year_unless_it_is_given(flags, days):
    assert load(*flags).retention == days * 86400


def test_minutes_are_not_taken_for_months(capsys):
    with pytest.raises(SystemExit):
        load("--retention=6m")
    assert "--retention (DEVLEDGER_RETENTION)" in capsys.readouterr().err


def test_the_url_comes_from_a_variable_and_is_not_shown(monkeypatch):
    monkeypatch.setenv("DEVLEDGER_DATABASE_URL", url := "postgresql://me:hunter2@db/archive")
    assert (load().database_url.get_secret_value(), "hunter2" in repr(load())) == (url, False)
