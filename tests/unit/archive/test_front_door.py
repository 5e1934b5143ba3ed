"""Who may call the archive. Each test starts a listener of its own on the loopback address."""

import asyncio
import json
import socket
import ssl
from contextlib import suppress

import aiohttp
import pytest
from aiohttp import web

from devledger.api import archive
from devledger.api.errors import InputError
from devledger.archive.front_door import CONFIG_MAPS, FrontDoor
from devledger.cluster.certificate import ARCHIVE, Certificate
from tests.support.certificates import issue
from tests.support.clock import settle
from tests.support.memory_client import MemoryClient

FRONT_PROXY_CA = issue("front-proxy-ca", authority=True)
OTHER_CA = issue("other-ca", authority=True)
API_SERVER = issue("front-proxy-client", FRONT_PROXY_CA)


class DoorUnderTest:
    def __init__(self, directory):
        self.client = MemoryClient()
        self.answered = 0
        self.tasks = []
        self._directory = directory
        self._certificate = Certificate(self.client, ARCHIVE, "devledger", 86400, directory)
        self.front_door = FrontDoor(self.client, self._certificate, self._answer, 60)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]

    async def _answer(self, _request):
        self.answered += 1
        return web.Response()

    async def start(self):
        self.listener = asyncio.create_task(self.front_door.run(f"127.0.0.1:{self.port}"))
        self.tasks = [self.listener, *map(asyncio.create_task, (self._certificate.run(), self.front_door.watch.run()))]
        await settle()

    async def trust(self, authority, names=("front-proxy-client",)):
        data = {"requestheader-client-ca-file": authority.pem, "requestheader-allowed-names": json.dumps(names)}
        metadata = {"namespace": "kube-system", "name": "extension-apiserver-authentication"}
        self.client.put(CONFIG_MAPS, {"metadata": metadata, "data": data})
        await settle()

    async def call(self, caller, headers=()):
        """Returns the HTTP status, or None if the connection is refused or the TLS handshake fails."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(self._certificate.certificate_file)
        if caller:
            context.load_cert_chain(*caller.save(self._directory / "caller"))
        url, host = f"https://127.0.0.1:{self.port}/", f"{archive.NAME}.devledger.svc"
        with suppress(aiohttp.ClientConnectionError):
            async with (
                aiohttp.ClientSession() as session,
                session.get(url, headers=headers, ssl=context, server_hostname=host) as reply,
            ):
                return reply.status
        return None


@pytest.fixture
async def door(tmp_path):
    under_test = DoorUnderTest(tmp_path)
    yield under_test
    for task in under_test.tasks:
        task.cancel()
    await asyncio.gather(*under_test.tasks, return_exceptions=True)


async def test_only_the_api_server_is_answered(door):
    await door.trust(FRONT_PROXY_CA)
    await door.start()
    assert await door.call(API_SERVER) == 200
    assert await door.call(issue("someone-else", FRONT_PROXY_CA)) == 401
    assert await door.call(issue("front-proxy-client", OTHER_CA)) is None
    assert await door.call(None) is None
    assert door.answered == 1


async def test_without_allowed_names_any_certificate_of_the_authority_is_answered(door):
    await door.trust(FRONT_PROXY_CA, names=())
    await door.start()
    assert await door.call(issue("someone-else", FRONT_PROXY_CA)) == 200
    assert await door.call(None) is None


async def test_the_archive_is_not_ready_until_the_cluster_names_a_front_proxy(door):
    await door.start()
    assert "give the API server its --requestheader flags" in door.front_door.why_closed
    await door.trust(FRONT_PROXY_CA)
    assert door.front_door.why_closed is None
    assert await door.call(API_SERVER) == 200


async def test_a_replaced_authority_is_no_longer_trusted(door):
    await door.trust(FRONT_PROXY_CA)
    await door.start()
    await door.trust(OTHER_CA)
    assert await door.call(API_SERVER) is None
    assert await door.call(issue("front-proxy-client", OTHER_CA)) == 200


async def test_an_authority_need_not_be_a_root(door):
    intermediate = issue("intermediate-ca", OTHER_CA, authority=True)
    await door.trust(intermediate)
    await door.start()
    assert await door.call(issue("front-proxy-client", intermediate)) == 200


async def test_a_port_that_is_in_use_is_reported_with_its_flag(door):
    await door.trust(FRONT_PROXY_CA)
    with socket.create_server(("127.0.0.1", door.port)):
        await door.start()
        with pytest.raises(InputError, match=f"--api-listen 127.0.0.1:{door.port}: .*in use"):
            await door.listener


@pytest.mark.parametrize(("count", "length"), [(130, 36), (20_000, 8), (1, 900_000)])
async def test_a_user_may_be_in_as_many_groups_as_the_api_server_accepts(door, count, length):
    await door.trust(FRONT_PROXY_CA)
    await door.start()
    groups = [("X-Remote-Group", str(number).zfill(length)) for number in range(count)]
    assert await door.call(API_SERVER, groups) == 200
