import contextlib
import ssl
from datetime import UTC, datetime, timedelta

import pytest

from devledger.cluster.certificate import issue

HOST = "devledger-webhook.devledger-system.svc"
LIFETIME = timedelta(days=90)


@pytest.fixture
def handshake(tmp_path):
    """Does TLS in memory, with a client that trusts only `bundle`."""

    def shake(pair, bundle, host=HOST):
        (tmp_path / "pair.pem").write_bytes(pair.certificate_pem + pair.key)
        serving = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        serving.load_cert_chain(tmp_path / "pair.pem")
        calling = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        calling.load_verify_locations(cadata=bundle.decode())
        up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
        client = calling.wrap_bio(down, up, server_hostname=host)
        for side in (client, serving.wrap_bio(up, down, server_side=True)):
            with contextlib.suppress(ssl.SSLWantReadError):
                side.do_handshake()
        client.do_handshake()
        return client.getpeercert()["subjectAltName"]

    return shake


def test_a_renewed_bundle_trusts_the_new_certificate_and_the_one_before_it_only(handshake):
    pairs = [None]
    for _ in range(3):
        pairs.append(issue(HOST, datetime.now(UTC), LIFETIME, pairs[-1]))
    _, oldest, before, new = pairs
    assert handshake(new, new.ca_bundle) == handshake(before, new.ca_bundle) == (("DNS", HOST),)
    with pytest.raises(ssl.SSLCertVerificationError):
        handshake(oldest, new.ca_bundle)
    with pytest.raises(ssl.SSLCertVerificationError):
        handshake(new, new.ca_bundle, "devledger-webhook.elsewhere.svc")


def test_a_certificate_is_valid_for_a_client_whose_clock_is_behind(handshake):
    pair = issue(HOST, datetime.now(UTC) + timedelta(minutes=30), LIFETIME, None)
    assert handshake(pair, pair.ca_bundle)


@pytest.mark.parametrize(
    ("host", "days", "good"),
    [(HOST, 0, True), (HOST, 59, True), (HOST, 60, False), ("devledger-webhook.elsewhere.svc", 0, False)],
)
def test_a_certificate_is_renewed_after_two_thirds_of_its_life_or_for_another_name(host, days, good):
    now = datetime(2026, 1, 1, tzinfo=UTC)
    assert issue(HOST, now, LIFETIME, None).is_fresh_for(host, now + timedelta(days=days)) == good


def test_a_certificate_that_was_issued_with_a_clock_far_ahead_is_replaced():
    now = datetime(2026, 1, 1, tzinfo=UTC)
    assert not issue(HOST, now + timedelta(days=400), LIFETIME, None).is_fresh_for(HOST, now)
