"""The entry point. The long-running processes start without the command line's libraries."""

import importlib
import os
import sys


def _import_aiohttp_without_roots() -> None:
    """It loads the system's certificates, 2 MiB, for a TLS context that no client here uses."""
    before = dict(os.environ)
    os.environ["SSL_CERT_FILE"] = os.devnull
    importlib.import_module("aiohttp")
    del os.environ["SSL_CERT_FILE"]
    os.environ.update(before)


def main() -> None:
    match sys.argv[1:2]:
        case ["agent"]:
            _import_aiohttp_without_roots()
            from devledger.agent.main import main as run_agent

            run_agent(sys.argv[2:])
        case ["operator"]:
            from devledger.controller.main import main as run_operator

            run_operator(sys.argv[2:])
        case ["archive"]:
            from devledger.archive.main import main as run_archive

            run_archive(sys.argv[2:])
        case _:
            from devledger.cli.app import main as run_command

            run_command()


if __name__ == "__main__":
    main()
