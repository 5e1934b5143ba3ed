"""The `kubernetes` package costs 10 MiB and a slower start, so only the code that uses it imports it."""

import asyncio
import sys

import pytest

CONNECT_AS_AN_AGENT = """
import asyncio, pathlib, sys
import devledger.agent.main
from devledger.cluster import client, credentials, kinds

async def ask():
    async with client.connect() as connection:
        print((await connection.get(kinds.NODES, "any"))["who"])

credentials.SERVICE_ACCOUNT = pathlib.Path(sys.argv[1])
asyncio.run(ask())
"""


async def run_python(program, *arguments):
    """Returns the lines that the program printed, and then whether it had loaded the package."""
    program += "\nimport sys; print('kubernetes' in sys.modules)"
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", program, *arguments, stdout=asyncio.subprocess.PIPE
    )
    output, _ = await process.communicate()
    return output.decode().splitlines()


async def test_an_agent_in_a_pod_connects_without_the_package(mirror, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(mirror.port))
    (mirror.folder / "ca.crt").write_text(mirror.authority.pem)
    (mirror.folder / "token").write_text("t")
    assert await run_python(CONNECT_AS_AN_AGENT, mirror.folder) == ["Bearer t", "False"]


@pytest.mark.parametrize("module", ["devledger.cli.app", "devledger.sandbox.lifecycle"])
async def test_commands_start_without_the_package(module):
    assert await run_python(f"import {module}") == ["False"]


async def test_the_operator_starts_without_the_package_and_can_still_import_it():
    program = """
import contextlib, sys
from devledger.__main__ import main

sys.argv = ["devledger", "operator", "--help"]
with contextlib.suppress(SystemExit):
    main()
print("kopf" in sys.modules, "kubernetes" in sys.modules)
import devledger.cluster.oidc_refresh
"""
    assert (await run_python(program))[-2:] == ["True False", "True"]
