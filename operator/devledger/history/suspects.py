"""Ranks devices by the evidence that they make jobs fail.

`attempts.py` turns the holds into observations, and `evidence.py` gives each device a score. This module decides which
scores make a suspect.

A job with several devices fails if one of them is bad, so the healthy neighbours of a bad device score high too. The
search is therefore greedy, and runs in rounds. Each round flags the devices with the highest scores and removes their
attempts. The next round scores the other devices again, now that those failures are explained away.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from itertools import islice

from devledger.history.attempts import Attempt, read_trials
from devledger.history.evidence import Assessment, Evidence
from devledger.history.explanation import Finding, explain
from devledger.history.tier import Ranking
from devledger.history.trials import MAX_TRIALS, Suspect, Trial

_BAYES_FACTOR_PER_DEVICE = 5
"""A suspect's Bayes factor must reach this number times the number of devices.

That corrects for multiple comparisons: the larger the fleet, the likelier it is that some healthy device had bad luck.
"""
_MIN_FAILURES = 3
_TIE_MARGIN = math.log(2)
"""Devices that failed together are tied unless the Bayes factor of one is at least twice that of the other."""
_MAX_ROUNDS = 12


def rank(trials: Iterable[Trial], most: int | None = MAX_TRIALS) -> Ranking:
    """Ranks the devices of the first `most` trials. `trials` must come with the latest end first, and are read once."""
    remaining_trials = iter(trials)
    devices, attempts = read_trials(islice(remaining_trials, most))
    findings = [Finding(device) for device in devices]
    _find_suspects(findings, attempts)
    rows = sorted(_build_rows(findings), key=_worst_first)

    first_unread = next(remaining_trials, None)
    return Ranking(devices=rows, cut_at=_to_datetime(first_unread.ended_at) if first_unread else None)


def _find_suspects(findings: Sequence[Finding], attempts: list[Attempt]) -> None:
    """Fills in the findings, which are indexed by device number."""
    threshold = math.log(_BAYES_FACTOR_PER_DEVICE * max(len(findings), 1))
    candidates = list(range(len(findings)))
    for _ in range(_MAX_ROUNDS):
        assessments = _assess_devices(candidates, attempts)
        for number, assessment in assessments.items():
            findings[number].assessment = assessment

        flagged = _flag_devices(findings, assessments, threshold)
        if not flagged:
            return
        _note_explained_failures(findings, attempts, flagged)
        candidates = [number for number in candidates if number not in flagged]
        attempts = [attempt for attempt in attempts if flagged.isdisjoint(attempt.devices)]


def _assess_devices(numbers: Iterable[int], attempts: Sequence[Attempt]) -> dict[int, Assessment]:
    """Assesses the devices. The index is large, and is freed on return, before the next round builds its own."""
    evidence = Evidence(attempts)
    return {number: evidence.assess(number) for number in numbers}


def _flag_devices(findings: Sequence[Finding], assessments: Mapping[int, Assessment], threshold: float) -> set[int]:
    """Marks the devices that this round finds to be suspect or tied, and returns their numbers."""
    flagged: set[int] = set()
    for number in sorted(assessments, key=lambda number: -assessments[number].score):
        assessment = assessments[number]
        if assessment.score < threshold:
            break
        if len(assessment.failures) < _MIN_FAILURES:
            continue

        shared_failures: Counter[int] = Counter()
        for attempt in assessment.failures:
            shared_failures.update(attempt.devices)
        if not flagged.isdisjoint(shared_failures):
            # It failed together with a device that was just flagged. The next round assesses it without those attempts.
            continue

        group = _find_tied_devices(assessment, shared_failures, assessments)
        for member in group:
            findings[member].tied_with = [findings[other].device for other in group if other != member]
            findings[member].is_suspect = len(group) == 1
        flagged.update(group)
    return flagged


def _find_tied_devices(
    leader: Assessment, shared_failures: Mapping[int, int], assessments: Mapping[int, Assessment]
) -> list[int]:
    """Returns the devices that took part in most of the leader's failures and score about as high, itself included."""
    tied = []
    for number, shared_count in shared_failures.items():
        shares_most_failures = 2 * shared_count > len(leader.failures)
        if shares_most_failures and number in assessments and assessments[number].score > leader.score - _TIE_MARGIN:
            tied.append(number)
    return sorted(tied)


def _note_explained_failures(findings: Sequence[Finding], attempts: Iterable[Attempt], flagged: set[int]) -> None:
    """Records, for each other device in a failure of a flagged device, which device explains that failure."""
    for attempt in attempts:
        if not attempt.failed:
            continue
        culprits = flagged.intersection(attempt.devices)
        if not culprits:
            continue
        for number in set(attempt.devices) - culprits:
            findings[number].failures_explained_by += (findings[min(culprits)].device.name,)


def _build_rows(findings: Iterable[Finding]) -> list[Suspect]:
    """Returns a row for each finding. The most recently held device must come first.

    Of several devices that were last held under the same name, all but the latest have been replaced, and are gone.
    """
    rows = []
    names_seen = set()
    for finding in findings:
        device = finding.device
        name = device.node, device.card.resource, device.id
        rows.append(_build_row(finding, gone=name in names_seen))
        names_seen.add(name)
    return rows


def _build_row(finding: Finding, *, gone: bool) -> Suspect:
    device, assessment = finding.device, finding.assessment
    assert assessment  # The first round assesses every device.
    card = device.card
    return Suspect(
        node=device.node,
        device=device.id,
        hardware_id=device.hardware_id,
        gone=gone,
        resource=card.resource,
        model=card.model and card.model.partition(" MIG ")[0],  # A MIG device's model is its GPU's, plus a profile.
        serial=card.serial,
        holds=device.holds,
        failed=device.failed_holds,
        suspect=finding.is_suspect,
        undecided=bool(finding.tied_with),
        score=round(assessment.score, 1),
        evidence=explain(finding, assessment),
        last_failed_at=None if device.last_failed_at is None else _to_datetime(device.last_failed_at),
    )


def _worst_first(row: Suspect) -> tuple[object, ...]:
    return not row.suspect, not row.undecided, -row.score, -row.failed, row.node, row.device


def _to_datetime(timestamp: float) -> datetime:
    return datetime.fromtimestamp(timestamp, UTC)
