"""The entry point. The two long-running processes start without the command line's libraries."""

import sys


def main() -> None:
    match sys.argv[1:2]:
        case ["agent"]:
            from devledger.agent.main import main as run_agent

            run_agent(sys.argv[2:])
        case ["operator"]:
            from devledger.controller.main import main as run_operator

            run_operator(sys.argv[2:])
        case _:
            from devledger.cli.app import main as run_command

            run_command()


if __name__ == "__main__":
    main()
