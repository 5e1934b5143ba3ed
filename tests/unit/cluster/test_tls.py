"""Which servers are trusted. Python 3.13 is stricter than kubectl unless it is told otherwise."""

import pytest

from devledger.cluster import credentials
from devledger.cluster.client import connect
from devledger.cluster.errors import ApiError
from tests.support.certificates import SERVER_NAME, data, issue

TOKEN = {"token": "t"}


@pytest.fixture(params=["kubeconfig", "service account"])
def source(request, mirror, monkeypatch):
    """What to give `connect` so that it finds the mirror in this way."""

    def prepare():
        if request.param == "kubeconfig":
            return mirror.kubeconfig(TOKEN)
        monkeypatch.setattr(credentials, "SERVICE_ACCOUNT", mirror.folder)
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(mirror.port))
        (mirror.folder / "ca.crt").write_text(mirror.authority.pem)
        (mirror.folder / "token").write_text("t\n")
        return None

    return prepare


@pytest.mark.parametrize(
    "flaw",
    [{}, {"key_usage": False}, {"identifiers": False}, {"critical": False}, {"by": issue("root", authority=True)}],
    ids=["sound", "as on MicroK8s", "as on older EKS", "uncritical constraints", "not a root"],
)
async def test_an_authority_that_kubectl_accepts_is_accepted(mirror, source, flaw):
    mirror.authority = issue("authority", authority=True, **flaw)
    await mirror.listen(issue("server", mirror.authority, identifiers=flaw.get("identifiers", True)))
    async with connect(source()) as client:
        assert await mirror.who(client) == "Bearer t"


@pytest.mark.parametrize("wrong", ["issuer", "expired", "signed by a leaf"])
async def test_a_wrong_chain_is_refused(mirror, source, wrong):
    if wrong == "signed by a leaf":
        mirror.authority = issue("authority")
    issuer = issue("authority", authority=True) if wrong == "issuer" else mirror.authority
    await mirror.listen(issue("server", issuer, days=-1 if wrong == "expired" else 1))
    async with connect(source()) as client:
        with pytest.raises(ApiError, match="CERTIFICATE_VERIFY_FAILED"):
            await mirror.who(client)
    assert mirror.seen == []


async def test_the_name_is_verified(mirror):
    async with connect(mirror.kubeconfig(TOKEN, {"tls-server-name": "other.test"})) as client:
        with pytest.raises(ApiError, match="Hostname mismatch"):
            await mirror.who(client)
    async with connect(mirror.kubeconfig(TOKEN, {"tls-server-name": SERVER_NAME})) as client:
        assert await mirror.who(client) == "Bearer t"


async def test_an_unknown_authority_is_trusted_only_on_request(mirror):
    unknown = {"certificate-authority-data": None}
    async with connect(mirror.kubeconfig(TOKEN, unknown)) as client:
        with pytest.raises(ApiError, match="CERTIFICATE_VERIFY_FAILED"):
            await mirror.who(client)
    async with connect(mirror.kubeconfig(TOKEN, unknown | {"insecure-skip-tls-verify": True})) as client:
        assert await mirror.who(client) == "Bearer t"


async def test_a_bundle_may_have_several_authorities_and_comments(mirror):
    bundle = f"\ufeff# Autorité\n{issue('old', authority=True).pem}{mirror.authority.pem}".replace("\n", "\r\n")
    async with connect(mirror.kubeconfig(TOKEN, {"certificate-authority-data": data(bundle)})) as client:
        assert await mirror.who(client) == "Bearer t"


async def test_a_pods_rotated_token_is_taken_up(mirror, source):
    async with connect(given := source()) as client:
        await mirror.who(client)
        mirror.kubeconfig({"token": "next"}) if given else (mirror.folder / "token").write_text("next")
        mirror.revoked.add("Bearer t")
        assert await mirror.who(client) == "Bearer next"
