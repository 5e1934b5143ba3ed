"""The operator's child process that finds the suspects. See `controller/handlers/suspects.py`.

It asks what `devledger suspects` asks, and prints the accused devices as a JSON list. If that fails, the last line on
stderr says why. Its only argument is an optional kubeconfig.
"""

import asyncio
import json
import os
import resource
import sys

from devledger.api import names
from devledger.api.errors import InputError
from devledger.api.model import Json
from devledger.cluster.client import connect
from devledger.cluster.errors import ApiError
from devledger.history.filters import Filter
from devledger.history.trials import Scope
from devledger.queries.reader import Reader
from devledger.queries.suspects import Suspects

_MAX_MEMORY_MIB = 256
"""The child shares the operator's container. Exceeding the container's limit would kill the operator too."""
_NICENESS = 10


async def _find_accused_devices(kubeconfig: str | None) -> list[Json]:
    async with connect(kubeconfig, manager=names.OPERATOR_MANAGER) as client:
        answer = await Suspects(Filter(), everywhere=True).answer(Reader(client))
    return [row.to_json() for row in answer.rows if row.scope is Scope.DEVICE and row.suspect and not row.gone]


def main(arguments: list[str]) -> None:
    os.nice(_NICENESS)
    max_bytes = _MAX_MEMORY_MIB * 2**20
    resource.setrlimit(resource.RLIMIT_DATA, (max_bytes, max_bytes))
    try:
        accused = asyncio.run(_find_accused_devices(arguments[0] if arguments else None))
    except MemoryError:
        sys.exit(f"it needs more than {_MAX_MEMORY_MIB} MiB; a fleet of this size needs a working archive")
    except (ApiError, InputError) as error:
        sys.exit(str(error))
    json.dump(accused, sys.stdout)


if __name__ == "__main__":
    main(sys.argv[1:])
