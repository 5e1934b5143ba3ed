"""Holds what the ranking has concluded about one device, and puts it into words for `Suspect.evidence`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from devledger.history.attempts import DeviceStats
from devledger.history.evidence import Assessment


@dataclass(slots=True)
class Finding:
    """What the ranking has concluded about one device so far."""

    device: DeviceStats
    assessment: Assessment | None = None
    """The assessment from the last round in which the device took part."""
    is_suspect: bool = False
    tied_with: Sequence[DeviceStats] = ()
    """Devices that nearly always ran with this one. One of the group is bad, and the holds do not show which."""
    failures_explained_by: tuple[str, ...] = ()
    """For each of its failures that another device explains, the name of that device."""


def explain(finding: Finding, assessment: Assessment) -> str:
    """Returns sentences that give the counts, the conclusion, and the holds that were left out."""
    sentences = [_describe_counts(assessment)]
    if conclusion := _describe_conclusion(finding, assessment):
        sentences.append(conclusion)
    if exclusions := _list_exclusions(finding, assessment):
        sentences.append(f"Set aside: {'; '.join(exclusions)}.")
    return " ".join(sentences)


def _describe_counts(assessment: Assessment) -> str:
    if not assessment.failures:
        return "No failure counts against it."

    runs = _pluralise(assessment.window_length, "run")
    if assessment.is_recent_window:
        runs = f"its last {runs}"
    jobs = _pluralise(len({attempt.job for attempt in assessment.failures}), "job")
    on_this_device = f"{len(assessment.failures)} of {runs} failed, from {jobs}"

    others = assessment.other_devices
    if others.total == 0:
        return f"{on_this_device}; nothing ran without it."
    return f"{on_this_device}; on other devices {others.failed / others.total:.0%} did."


def _describe_conclusion(finding: Finding, assessment: Assessment) -> str | None:
    if finding.is_suspect:
        return "Neither chance nor the jobs themselves explain that."
    if finding.tied_with:
        names = ", ".join(device.name for device in finding.tied_with)
        return f"It ran with {names} too often to tell which of them is bad: run jobs on each alone."
    if not assessment.failures or assessment.other_devices.total == 0:
        return None
    if assessment.score > 0:
        return "Chance or the jobs themselves can explain that."
    return "That is nothing unusual."


def _list_exclusions(finding: Finding, assessment: Assessment) -> list[str]:
    device = finding.device
    exclusions = []
    for name, count in Counter(finding.failures_explained_by).items():
        exclusions.append(f"{_pluralise(count, 'failure')} beside {name}")
    if assessment.broken_job_failures:
        exclusions.append(f"{_pluralise(assessment.broken_job_failures, 'failure')} of jobs that fail everywhere")
    if device.repeated_failures:
        exclusions.append(f"{_pluralise(device.repeated_failures, 'repeated failure')} of jobs that never succeeded")
    if device.inconclusive_holds:
        exclusions.append(f"{_pluralise(device.inconclusive_holds, 'hold')} that neither failed nor succeeded")
    return exclusions


def _pluralise(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
