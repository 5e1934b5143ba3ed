"""`devledger ui` without a browser: whom it answers, what it answers, and what it refuses to start with."""

import json

import pytest
import urllib3
from yarl import URL

from tests.support import commands
from tests.web import scene
from tests.web.browser import serving


@pytest.fixture(scope="module")
def address(saved):
    with serving("--histories", saved) as ui:
        yield URL(ui.address)
    assert ui.said.count("\n") == 1  # Its greeting: no request is logged, and so no token.


def get(url, method="GET", **headers):
    return urllib3.request(method, str(url), headers=headers, retries=False)


def ask(address, question, **params):
    return get(address.with_path(f"/api/{question}").with_query(**address.query, **params))


def test_the_page_is_served_on_loopback_under_a_strict_policy(address):
    response = get(address)
    assert (address.host, response.status) == ("127.0.0.1", 200)
    policy = response.headers["Content-Security-Policy"]
    assert policy.startswith("default-src 'none'; script-src 'nonce-")
    assert "frame-ancestors 'none'" in policy
    assert "unsafe" not in policy
    assert (response.headers["Referrer-Policy"], response.headers["Cache-Control"]) == ("no-referrer", "no-store")
    assert address.query["token"] not in response.data.decode()


@pytest.mark.parametrize("path", ["/", "/api/fleet", "/api/timeline", "/elsewhere"])
@pytest.mark.parametrize("query", [{}, {"token": ""}, {"token": "wrong"}, {"token": "é"}], ids=str)
def test_nothing_is_told_without_the_token(address, path, query):
    response = get(address.with_path(path).with_query(query))
    assert response.status == 401
    assert "with its token" in response.data.decode()


@pytest.mark.parametrize(
    ("host", "status"), [("localhost:8080", 200), ("example.com", 421), ("127.0.0.1.example.com", 421)]
)
def test_only_a_local_name_is_answered(address, host, status):
    assert get(address, Host=host).status == status


def test_nothing_can_be_written(address):
    assert get(address, "POST").status == 405


@pytest.mark.parametrize(
    ("question", "params", "command"),
    [
        ("timeline", {"device": scene.BAD, "failed": "true"}, f"history --device {scene.BAD} --failed"),
        ("timeline", {"node": "gpu-03", "namespace": "vision"}, "history --node gpu-03 -n vision"),
        ("suspects", {}, "suspects"),
    ],
)
def test_the_rows_are_those_of_the_commands(address, saved, question, params, command):
    printed = json.loads(commands.run(*command.split(), "--histories", saved, "-o", "json").stdout)
    answer = ask(address, question, **params).json()
    rows = answer["rows"] + answer.get("cleared", [])
    for row in rows:
        row.pop("timeline", None)  # The page's link to a suspect's holds.
    assert rows
    assert len(rows) == len(printed)
    assert all(row.items() <= other.items() for row, other in zip(rows, printed, strict=True))


@pytest.mark.parametrize(
    ("question", "params", "cause"),
    [("timeline", {"since": "soon"}, '"soon" is not a duration'), ("usage", {"by": "mood"}, '"mood" is not')],
)
def test_a_wrong_address_is_told_its_cause(address, question, params, cause):
    response = ask(address, question, **params)
    assert (response.status, response.json()["kind"]) == (400, "invalid")
    assert cause in response.json()["message"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--port {port}", "address already in use"),
        ("--since 7d", "are for --export"),
        ("--export {folder}/x.html --since soon", '--since: "soon" is not a duration'),
        ("--export {folder}/absent/x.html", "absent/x.html: No such file or directory"),
        ("--export {saved}", "would overwrite the file of --histories"),
    ],
)
def test_bad_flags_get_one_line(address, saved, tmp_path, flags, cause):
    done = commands.run(
        "ui", "--histories", saved, *flags.format(port=address.port, folder=tmp_path, saved=saved).split()
    )
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert cause in done.stderr


def test_an_export_of_one_namespace_names_no_other(saved, tmp_path):
    commands.run("ui", "--histories", saved, "-n", "vision", "--export", tmp_path / "page.html")
    text = (tmp_path / "page.html").read_text()
    assert '"namespace":"vision"' in text
    assert "speech" not in text
