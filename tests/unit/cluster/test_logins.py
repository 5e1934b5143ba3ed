"""Credentials that fail, expire, are revoked and are renewed."""

import asyncio
import base64
import json
import os
import time

import pytest
import yaml
from aiohttp import web

from devledger.cluster import credentials, kinds, logins
from devledger.cluster.client import connect
from devledger.cluster.errors import ApiError
from tests.support import kubeconfigs
from tests.support.certificates import data, issue
from tests.support.kubeconfigs import Plugin

PAST, FUTURE = ({"expirationTimestamp": f"{year}-01-01T00:00:00Z"} for year in (2001, 2999))


def certificate(mirror, name):
    pair = issue(name, mirror.authority)
    return {"clientCertificateData": pair.pem, "clientKeyData": pair.key_pem}


@pytest.fixture
def always_rereading(monkeypatch):
    monkeypatch.setattr(credentials, "REREAD_SECONDS", 0)


@pytest.mark.parametrize("earlier", [[], [{"token": "a"} | PAST]], ids=["at first", "at a renewal"])
async def test_a_plugin_that_fails_once_is_heard_and_tried_again(mirror, tmp_path, capfd, earlier):
    plugin = Plugin(tmp_path, *earlier, "fail", {"token": "b"})
    async with connect(mirror.kubeconfig(plugin.user())) as client:
        before = [await mirror.who(client) for _ in earlier]
        with pytest.raises(ApiError, match=r"the credential plugin \S+/plugin failed with exit status 1$"):
            await mirror.who(client)
        assert await mirror.who(client) == "Bearer b"
    assert mirror.seen == [*before, "Bearer b"]
    assert "to log in, open https://login.test/device" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("answer", "fields", "cause"),
    [
        ("Welcome!", {}, "printed no ExecCredential: Invalid JSON"),
        (None, {}, "printed no ExecCredential: status: must be a mapping"),
        ({}, {}, "gave neither a token nor a client certificate"),
        ({"token": "a\nb"}, {}, "status.token: must be one line"),
        ({"token": "a", "expirationTimestamp": "soon"}, {}, "status.expirationTimestamp: "),
        ({"clientCertificateData": issue("me").pem}, {}, "certificate and key are not a matching"),
        (
            {},
            {"command": "./absent", "installHint": "Get it\nfrom IT."},
            "cannot be started: .*No such.* Get it from IT",
        ),
    ],
)
async def test_a_broken_plugin_gives_one_line_and_no_request(mirror, tmp_path, answer, fields, cause):
    async with connect(mirror.kubeconfig(Plugin(tmp_path, answer).user(**fields))) as client:
        with pytest.raises(ApiError, match=rf"\A[^\n]*{cause}[^\n]*\Z"):
            await mirror.who(client)
    assert mirror.seen == []


async def test_a_plugin_that_hangs_is_given_up(mirror, tmp_path, monkeypatch):
    monkeypatch.setattr(logins, "LOGIN_SECONDS", 0.05)
    async with connect(mirror.kubeconfig(Plugin(tmp_path).user(command="sleep", args=["60"]))) as client:
        with pytest.raises(ApiError, match="the credential plugin sleep gave no answer"):
            await mirror.who(client)


@pytest.mark.parametrize("expiry", [{}, FUTURE])
async def test_a_credential_is_kept_until_it_expires(mirror, tmp_path, always_rereading, expiry):
    plugin = Plugin(tmp_path, {"token": "a"} | PAST, {"token": "b"} | expiry, "fail")
    async with connect(mirror.kubeconfig(plugin.user())) as client:
        assert [await mirror.who(client) for _ in range(4)] == ["Bearer a", "Bearer b", "Bearer b", "Bearer b"]


async def test_a_401_renews_once_for_all_requests_and_each_is_sent_again_whole(mirror, tmp_path):
    plugin = Plugin(tmp_path, {"token": "a"} | FUTURE, {"token": "b"})
    async with connect(mirror.kubeconfig(plugin.user())) as client:
        await mirror.who(client)
        mirror.revoked.add("Bearer a")
        answers = await asyncio.gather(*(client.patch(kinds.NODES, "any", {"n": n}) for n in range(5)))
    assert answers == [{"who": "Bearer b", "body": f'{{"n":{n}}}'} for n in range(5)]
    assert len(plugin.calls) == 2


async def test_a_401_that_renewing_does_not_mend_is_reported(mirror, tmp_path):
    mirror.revoked.add("Bearer a")
    async with connect(mirror.kubeconfig(Plugin(tmp_path, {"token": "a"}).user())) as client:
        with pytest.raises(ApiError, match="Unauthorized", check=lambda error: error.status == 401):
            await mirror.who(client)
    assert mirror.seen == ["Bearer a"]


async def test_a_plugins_renewed_certificate_is_used_though_a_connection_is_open(mirror, tmp_path):
    plugin = Plugin(tmp_path, certificate(mirror, "a") | PAST, certificate(mirror, "b"), certificate(mirror, "c"))
    async with connect(mirror.kubeconfig(plugin.user())) as client:
        assert [await mirror.who(client) for _ in range(3)] == ["a", "b", "b"]
        mirror.revoked.add("b")
        assert await mirror.who(client) == "c"


async def test_a_plugin_gets_its_variables_and_on_request_the_cluster(mirror, tmp_path):
    plugin = Plugin(tmp_path, {"token": "a"})
    user = plugin.user(command="./plugin", env=[{"name": "REGION", "value": "north"}], provideClusterInfo=True)
    extensions = [{"name": "client.authentication.k8s.io/exec", "extension": {"audience": "lab"}}]
    async with connect(mirror.kubeconfig(user, {"extensions": extensions})) as client:
        await mirror.who(client)
    (call,) = plugin.calls
    authority = {"certificate-authority-data": data(mirror.authority.pem)}
    assert call["spec"]["cluster"] == {"server": mirror.url, "config": {"audience": "lab"}} | authority
    assert (call["kind"], call["region"]) == ("ExecCredential", "north")


@pytest.fixture
def stdin():
    """Puts another file in the place of this process's standard input."""
    usual = os.dup(0)
    yield lambda file: os.dup2(file.fileno(), 0)
    os.dup2(usual, 0)
    os.close(usual)


async def test_an_interactive_plugin_reads_the_terminal(mirror, tmp_path, stdin):
    plugin = Plugin(tmp_path, "ask")
    keyboard, terminal = os.openpty()
    with os.fdopen(keyboard, "wb", 0) as keys, os.fdopen(terminal) as file:
        stdin(file)
        keys.write(b"typed\n")
        async with connect(mirror.kubeconfig(plugin.user(interactiveMode="Always"))) as client:
            assert await mirror.who(client) == "Bearer typed"
    assert plugin.calls[0]["spec"] == {"interactive": True}


@pytest.mark.parametrize(("mode", "cause"), [("Always", "is no terminal"), ("IfAvailable", "exit status 1")])
async def test_a_plugin_does_not_eat_what_is_piped_to_a_command(mirror, tmp_path, stdin, mode, cause):
    (tmp_path / "pod.yaml").write_text("kind: Pod\n")
    with (tmp_path / "pod.yaml").open() as file:
        stdin(file)
        async with connect(mirror.kubeconfig(Plugin(tmp_path, "ask").user(interactiveMode=mode))) as client:
            with pytest.raises(ApiError, match=cause):
                await mirror.who(client)
        assert file.read() == "kind: Pod\n"


async def test_rotated_certificate_files_are_used_once_both_are_written(mirror, tmp_path, always_rereading):
    files = issue("a", mirror.authority).save(tmp_path / "me")
    renewed = issue("b", mirror.authority)
    async with connect(mirror.kubeconfig({"client-certificate": "me.crt", "client-key": "me.key"})) as client:
        await mirror.who(client)
        for file, text in zip(files, (renewed.pem, renewed.key_pem), strict=True):
            file.write_text(text)
            await mirror.who(client)
    assert mirror.seen == ["a", "a", "b"]


async def test_a_rotated_token_file_is_used_and_an_empty_one_is_not(mirror, tmp_path, always_rereading):
    (tmp_path / "token").write_text("a\n")
    async with connect(mirror.kubeconfig({"tokenFile": "token"})) as client:
        for text in ("a\n", "", "b\r\n"):
            (tmp_path / "token").write_text(text)
            await mirror.who(client)
    assert mirror.seen == ["Bearer a", "Bearer a", "Bearer b"]


@pytest.mark.parametrize("name", ["lab", "other"], ids=["the same name", "another context"])
async def test_another_clusters_token_never_reaches_this_one(mirror, always_rereading, name):
    async with connect(file := mirror.kubeconfig({"token": "a"})) as client:
        kubeconfigs.write(file, {"server": "https://other.test"}, {"token": "secret"}, name=name)
        assert await mirror.who(client) == "Bearer a"


def id_token(seconds):
    claims = json.dumps({"exp": int(time.time()) + seconds}).encode()
    return f"header.{base64.urlsafe_b64encode(claims).decode().rstrip('=')}.signature"


async def test_an_oidc_token_is_refreshed_and_kubectl_gets_the_next_refresh_token(mirror):
    fresh, grants = id_token(600), []

    async def discovery(_):
        return web.json_response({"token_endpoint": f"{mirror.url}/token"})

    async def token(request):
        grants.append((request.headers["Authorization"], (await request.post())["refresh_token"]))
        return web.json_response({"id_token": fresh, "refresh_token": "second-use"})

    mirror.routes = {"/.well-known/openid-configuration": discovery, "/token": token}
    config = {"idp-issuer-url": mirror.url, "client-id": "id", "client-secret": "pw", "refresh-token": "first-use"}
    user = {"auth-provider": {"name": "oidc", "config": config}}
    config["id-token"] = id_token(-5)
    async with connect(mirror.kubeconfig(user)) as client:
        with pytest.raises(ApiError, match=r"the auth-provider oidc gave no token: .*CERTIFICATE_VERIFY_FAILED"):
            await mirror.who(client)

    config["idp-certificate-authority-data"] = data(mirror.authority.pem)
    file = mirror.kubeconfig(user)
    for _ in range(2):
        async with connect(file) as client:
            assert await mirror.who(client) == f"Bearer {fresh}"
    assert grants == [(f"Basic {data('id:pw')}", "first-use")]
    config |= {"id-token": fresh, "refresh-token": "second-use"}
    assert yaml.safe_load(file.read_text())["users"][0]["user"] == user


def oidc_user(mirror):
    config = {"idp-issuer-url": mirror.url, "client-id": "id", "refresh-token": "spent"}
    config["idp-certificate-authority-data"] = data(mirror.authority.pem)
    return {"auth-provider": {"name": "oidc", "config": config}}


async def test_an_issuers_refusal_is_reported_with_its_status_and_url(mirror):
    async def discovery(_):
        return web.json_response({"token_endpoint": f"{mirror.url}/token"})

    async def token(_):
        return web.json_response({"error": "invalid_grant"}, status=400)

    mirror.routes = {"/.well-known/openid-configuration": discovery, "/token": token}
    async with connect(mirror.kubeconfig(oidc_user(mirror))) as client:
        with pytest.raises(ApiError, match=rf"the auth-provider oidc gave no token: .*400.*{mirror.url}/token"):
            await mirror.who(client)
    assert mirror.seen == []


async def test_the_gcp_provider_asks_its_command(mirror):
    answer = json.dumps({"credential": {"access_token": "a", "token_expiry": FUTURE["expirationTimestamp"]}})
    provider = {"name": "gcp", "config": {"cmd-path": "echo", "cmd-args": f"'{answer}'"}}
    async with connect(mirror.kubeconfig({"auth-provider": provider})) as client:
        assert await mirror.who(client) == "Bearer a"
