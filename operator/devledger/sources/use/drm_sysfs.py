"""Reads what sysfs tells about the use of AMD's and Intel's GPUs as a whole, and about KFD's processes.

Finding a file takes many lookups, so the local paths of a card's files are found once. Reading one runs code in the
driver, so every read has a deadline.
"""

import posixpath
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from devledger.devices.device import HostDevice
from devledger.sources import numa
from devledger.sources.deadline import attempt_all
from devledger.sources.host import Host, read_small_text

_KFD_PROCESSES = "/sys/class/kfd/kfd/proc"


class CardFiles(NamedTuple):
    """The local paths of those files that a card has."""

    power_state: str | None = None
    busy_percent: str | None = None
    """amdgpu's utilisation at this moment."""
    sleep_milliseconds: str | None = None
    """A counter of the time for which Intel's GPU has slept, which it does whenever it has no work."""
    memory_used: str | None = None
    energy_microjoules: str | None = None


class CardValues(NamedTuple):
    suspended: bool = False
    """Whether the card is powered down. It then does no work, and is not read, since that would wake it."""
    busy_percent: int | None = None
    sleep_milliseconds: int | None = None
    memory_used: int | None = None
    energy_microjoules: int | None = None
    hung: bool = False


def find_card_files(host: Host, card: HostDevice) -> CardFiles:
    """A partition has the files of its GPU. Raises `OSError` if sysfs cannot be read."""
    directory = f"{numa.PCI_DEVICES}/{card.row.pci_bus_id}"

    def find_first(names: Iterable[str]) -> str | None:
        for name in names:
            if file := host.find_or_none(f"{directory}/{name}"):
                return host.to_local_path(file.path)
        return None

    sleep_names = ["tile0/gt0/gtidle/idle_residency_ms"]  # This is xe's, and the others are i915's.
    for path in card.row.paths:
        sleep_names.append(f"drm/{posixpath.basename(path)}/power/rc6_residency_ms")
    energy_names = []
    for monitor in sorted(host.list_names(f"{directory}/hwmon")):
        energy_names += [f"hwmon/{monitor}/energy1_input", f"hwmon/{monitor}/energy2_input"]
    return CardFiles(
        power_state=find_first(["power/runtime_status"]),
        busy_percent=find_first(["gpu_busy_percent"]),
        sleep_milliseconds=find_first(sleep_names),
        memory_used=find_first(["mem_info_vram_used"]),
        energy_microjoules=find_first(energy_names),
    )


def read_cards(cards: Iterable[CardFiles]) -> dict[CardFiles, CardValues]:
    distinct_cards = set(cards)
    outcomes = _read_files([card.power_state for card in distinct_cards])
    values = {}
    paths: list[str | None] = []
    for card in distinct_cards:
        if outcomes.get(card.power_state) == "suspended":
            values[card] = CardValues(suspended=True, busy_percent=0 if card.busy_percent else None)
        else:
            paths += [card.busy_percent, card.sleep_milliseconds, card.memory_used, card.energy_microjoules]
    outcomes |= _read_files(paths)
    for card in distinct_cards - values.keys():
        values[card] = CardValues(
            busy_percent=_parse_number(outcomes.get(card.busy_percent)),
            # The counter stays at 0 where sleep is turned off, and then tells nothing.
            sleep_milliseconds=_parse_number(outcomes.get(card.sleep_milliseconds)) or None,
            memory_used=_parse_number(outcomes.get(card.memory_used)),
            energy_microjoules=_parse_number(outcomes.get(card.energy_microjoules)),
            hung=any(isinstance(outcomes.get(path), TimeoutError) for path in card),
        )
    return values


def read_kfd_memory(host: Host, gpu_ids: Mapping[str, str]) -> dict[str, dict[int, int]]:
    """Returns, for each key of `gpu_ids`, how many bytes of that GPU's memory each of ROCm's processes has.

    Every such process has a file for every GPU that it can see, so one without memory there is left out.
    """
    directory = host.find_or_none(_KFD_PROCESSES)
    if directory is None:
        return {}
    pids = [int(name) for name in host.list_names(directory.path) if name.isdecimal()]
    paths = {}
    for key, gpu_id in gpu_ids.items():
        for pid in pids:
            paths[key, pid] = host.to_local_path(f"{directory.path}/{pid}/vram_{gpu_id}")
    outcomes = _read_files(list(paths.values()))
    memory: dict[str, dict[int, int]] = {}
    for (key, pid), path in paths.items():
        if size_bytes := _parse_number(outcomes[path]):
            memory.setdefault(key, {})[pid] = size_bytes
    return memory


def _read_files(paths: Sequence[str | None]) -> dict[str | None, object]:
    """Returns each file's text, or the error that reading it gave."""
    known_paths = [path for path in paths if path]
    outcomes = attempt_all([(read_small_text, path) for path in known_paths])
    return dict(zip(known_paths, outcomes, strict=True))


def _parse_number(outcome: object) -> int | None:
    return int(outcome) if isinstance(outcome, str) and outcome.isdecimal() else None
