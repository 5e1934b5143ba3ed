"""The entry point of every devledger program.

Each branch imports only its own program, so that the agent, the operator and the archive do not spend memory on the
command line's libraries, and a command does not wait for theirs.
"""

import sys

from devledger.api import descriptions
from devledger.runtime import startup


def main() -> None:
    descriptions.enabled = False
    match sys.argv[1:2]:
        case ["agent"]:
            startup.share_malloc_arena()
            startup.keep_large_buffers_off_the_heap()
            startup.import_aiohttp_without_roots()
            startup.shrink_tls_buffers()
            from devledger.agent.main import main as run_agent

            run_agent(sys.argv[2:])
        case ["operator"]:
            startup.shrink_tls_buffers()
            startup.import_kopf_without_kubernetes()
            from devledger.controller.main import main as run_operator

            run_operator(sys.argv[2:])
        case ["archive"]:
            startup.share_malloc_arena()
            from devledger.archive.main import main as run_archive

            run_archive(sys.argv[2:])
        case _:
            startup.reduce_garbage_collection()
            from devledger.cli.app import main as run_command

            run_command()


if __name__ == "__main__":
    main()
