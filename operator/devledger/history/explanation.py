"""Holds what the ranking has concluded about one device or node, and puts it into words for `Suspect.evidence`."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from devledger.api.model import format_time
from devledger.api.wording import format_short_list
from devledger.history.evidence import Evidence, has_repeated_errors, list_error_occasions
from devledger.history.hardware import Hardware

_NAMES_SHOWN = 8


class Finding(NamedTuple):
    """What the ranking has concluded about one device or node."""

    hardware: Hardware
    evidence: Evidence
    explained_runs: Mapping[str, int]
    """By the name of a suspect, how many runs were set aside because they also had that suspect."""
    other_runs: int
    """How many of the fleet's runs did not have it."""
    other_failures: int
    is_suspect: bool = False
    tied_group: Sequence[Hardware] = ()
    """It and what nearly always ran with it. One of the group is bad, and the holds do not show which."""


def explain(finding: Finding) -> str:
    """Returns sentences that give the counts, the conclusion, and the holds that were left out."""
    sentences = [
        _describe_errors(finding.hardware),
        _describe_failures(finding),
        _describe_conclusion(finding),
        _describe_exclusions(finding),
    ]
    return " ".join(sentence for sentence in sentences if sentence)


def _describe_errors(hardware: Hardware) -> str | None:
    if not hardware.errors:
        return None
    codes = ", ".join(sorted({error.code for error in hardware.errors}))
    occasions = _pluralise(len(list_error_occasions(hardware.errors)), "occasion")
    last_time = format_time(datetime.fromtimestamp(max(hardware.errors).time, UTC))
    return f"It logged hardware errors ({codes}) on {occasions}, last at {last_time}."


def _describe_failures(finding: Finding) -> str:
    evidence = finding.evidence
    failures = evidence.failures
    if not failures:
        return "No failure counts against it."

    runs = _pluralise(len(evidence.runs), "run")
    if evidence.is_recent:
        runs = f"its last {runs}"
    how = "failed or kept restarting" if any(run.restarts for run in failures) else "failed"
    jobs = _pluralise(len({run.job for run in failures}), "job")
    counts = f"{len(failures):,} of {runs} {how}, from {jobs}"
    if finding.other_runs == 0:
        return f"{counts}; nothing ran without it."
    expected_failures = sum(run.failure_chance for run in evidence.runs)
    elsewhere = f"Without it, {finding.other_failures:,} of {_pluralise(finding.other_runs, 'run')} failed."
    return f"{counts}, where those workloads' other runs predict {expected_failures:.1f}. {elsewhere}"


def _describe_conclusion(finding: Finding) -> str | None:
    if has_repeated_errors(finding.hardware.errors):
        return "Repeated hardware errors make it a suspect, however its jobs ended."
    if finding.is_suspect and finding.hardware.is_node:
        return "Neither chance nor the jobs themselves explain that, and the failures point to no single device."
    if finding.is_suspect:
        return "Neither chance nor the jobs themselves explain that."
    if finding.tied_group:
        others = [hardware.name for hardware in finding.tied_group if hardware is not finding.hardware]
        names = format_short_list(others, _NAMES_SHOWN)
        return f"It ran with {names} too often to tell which of them is bad: run jobs on each alone."
    if not finding.evidence.failures or finding.other_runs == 0:
        return None
    if finding.evidence.score > 0:
        return "Chance or the jobs themselves can explain that."
    return "That is nothing unusual."


def _describe_exclusions(finding: Finding) -> str | None:
    hardware = finding.hardware
    exclusions = []
    for name, count in finding.explained_runs.items():
        exclusions.append(f"{_pluralise(count, 'run')} that also had {name}")
    if hardware.retries:
        exclusions.append(f"{_pluralise(hardware.retries, 'run')} that retried a failure")
    if hardware.interrupted_holds:
        exclusions.append(f"{_pluralise(hardware.interrupted_holds, 'hold')} cut short by the cluster or the node")
    return f"Set aside: {'; '.join(exclusions)}." if exclusions else None


def _pluralise(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count:,} {noun}s"
