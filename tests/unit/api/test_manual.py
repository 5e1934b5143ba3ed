"""The manual states every limit and explains every reason that the source has.

Each check is followed by a test that gives it a faulty manual or a new reason, to show that the check can fail.
"""

import re
from collections import Counter
from enum import Enum
from pathlib import Path

import pytest

import devledger
from devledger.api import limits, reasons
from devledger.api.status import ChangeType
from devledger.cluster import kinds
from tests.support.manual import PAGES, table_rows
from tests.support.reason_scan import find_reasons

SOURCE = Path(devledger.__file__).parent

LIMIT_ROWS = {
    "Devices on a node": limits.DEVICES_PER_NODE,
    "Matches of one glob": limits.GLOB_MATCHES,
    "Replicas of a device (`count`)": limits.REPLICAS_PER_DEVICE,
    "Replicas in one resource": limits.KUBELET_IDS_PER_RESOURCE,
    "Characters of a device's ID": limits.ID_LENGTH,
    "Unresolved IDs in another plugin's resource": limits.OPAQUE_IDS_LISTED,
    "Characters of a pin's annotation": limits.PIN_LENGTH,
    "Characters of a selector": limits.SELECTOR_LENGTH,
    "Terms of a selector": limits.SELECTOR_TERMS,
    "Devices of a pinned pod under DRA": limits.DEVICES_PER_CLAIM,
    "IDs shown for one container's resource": limits.IDS_SHOWN_PER_ASSIGNMENT,
    "IDs shown for a node's running pods, and separately for its ended pods": limits.IDS_SHOWN_PER_NODE,
    "Kinds of [error](device-errors.md) on one hold": limits.ERRORS_PER_HOLD,
    "Kinds of error shown for a node's running pods": limits.ERRORS_SHOWN_PER_NODE,
    "`healthChanges` of one hold": limits.HEALTH_CHANGES_PER_HOLD,
    "`disturbances` of one hold": limits.DISTURBANCES_PER_HOLD,
    "`unheldUses` in an inventory": limits.UNHELD_USES,
    "Ended assignments in an inventory": limits.ENDED_ASSIGNMENTS,
    "Handled `changes` in an inventory": limits.CHANGES,
    "Unhandled `changes` in an inventory": limits.UNHANDLED_CHANGES,
    "Handled changes that tell of pods, such as `HoldIdle`": limits.TRANSIENT_CHANGES,
    "Unhandled changes that tell of pods": limits.UNHANDLED_TRANSIENT_CHANGES,
    "`problems` in an inventory": limits.PROBLEMS,
    "Different pins that have labels on Nodes at once": limits.EXCLUSION_LABELS,
    "Holds in a node's history": limits.HISTORY_HOLDS,
    "Cordons, tests and liftings in a node's history": limits.HISTORY_CORDON_EVENTS,
    "Changes in a node's history": limits.HISTORY_CHANGES,
    "Outages in a node's history": limits.HISTORY_OUTAGES,
    "Ended holds that are waiting to be written to the history": limits.UNRECORDED_HOLDS,
    "Size of a spec file": limits.SPEC_FILE_BYTES,
    "Size of a dump": limits.DUMP_FILE_BYTES,
    "Values in a spec file, including those of files embedded in it": limits.SPEC_FILE_VALUES,
    "Values in a dump": limits.DUMP_FILE_VALUES,
    "Levels of nesting, including through YAML aliases": limits.FILE_DEPTH,
    "Data that YAML aliases repeat, at 16 bytes for each value plus its text": limits.ALIAS_BYTES,
    "Entries in a price file": limits.PRICES,
    "Plugin containers and config files in a file for `import-gdp`": limits.GDP_SETTINGS,
}
"""Each limit, under the first cell of its row in reference/limits.md."""

_KUBERNETES_WORDS = """
    APIGroup APIResourceList ConfigMap DaemonSet DeletionByDeviceTaintManager DeletionByTaintManager DisruptionBudget
    DisruptionTarget DoesNotExist Equal EvictionByEvictionAPI ExecCredential Fail IfAvailable NamespaceTerminating
    NoExecute NoSchedule NotIn NotTerminating PartialObjectMetadata PodScheduled PreemptionByScheduler PriorityClass
    ContainerStatusUnknown DeletionByPodGC FailureTarget OOMKilled TerminationByKubelet TerminationTarget
    AlwaysAllow DoNotSchedule IfNotPresent WorkloadDeleted WorkloadEvictedDueToPreempted
    ReplicaSet RuntimeDefault StatefulSet ToBeDeletedByClusterAutoscaler UnexpectedAdmissionError
"""
_KUBELET_PROTOCOL_WORDS = """
    AllocResp ContainerName DRAPlugin DeviceIDs GetDevicePluginOptions GetInfo GetPreferredAllocation ListAndWatch
    NodePrepareResources NodeUnprepareResources NodeWatchResources NotifyRegistrationStatus PodDeviceEntries PodUID
    PreStartContainer RegisteredDevices ResourceName
"""
_OTHER_VALUES = """
    Removed UntilQuiet UntilReset
    Cluster User Workload BackoffLimitExceeded DeadlineExceeded
    Absent CloudEvents Device DevicePlugin Devledger GenericDevicePlugin Healthy LabelsRemoved MiB Other Readable
    TaintRemoved Unhealthy
"""
_WORDS_OF_READINGS = "Processes Activity ProcessActivity Memory Energy OpenFiles Open Context MpsClient KiB"
NOT_REASONS = {
    *_WORDS_OF_READINGS.split(),
    *_KUBERNETES_WORDS.split(),
    *_KUBELET_PROTOCOL_WORDS.split(),
    *_OTHER_VALUES.split(),
    *(value.kind for value in vars(kinds).values() if isinstance(value, kinds.Kind)),
}
"""The words in the source that look like devledger's reasons, but are not."""


def wrong_limits(page):
    """The rows of LIMIT_ROWS that the page lacks, or in which it gives another number."""
    stated = {row[0]: row[1] for row in table_rows(page)}
    wrong = []
    for label, value in LIMIT_ROWS.items():
        if stated.get(label) not in (f"{value:,}", f"{value / 2**20:g} MiB"):
            wrong.append(label)
    return wrong


def test_every_limit_stands_in_its_own_row():
    assert wrong_limits(PAGES["reference/limits.md"]) == []


def test_every_limit_in_the_source_has_a_row():
    values_in_source = Counter(value for name, value in vars(limits).items() if name.isupper())
    assert values_in_source == Counter(LIMIT_ROWS.values()), "add the new limit to LIMIT_ROWS and to the manual"


def test_a_wrong_limit_is_noticed_although_another_row_has_the_right_number(tmp_path):
    page = tmp_path / "limits.md"
    text = PAGES["reference/limits.md"].read_text()
    page.write_text(text.replace("| Matches of one glob | 1,024 |", "| Matches of one glob | 512 |"))
    assert "| 1,024 |" in page.read_text()
    assert wrong_limits(page) == ["Matches of one glob"]


def explained_in(*pages):
    """The words that have a table row of their own: they are in its first cell, and its other cells have text."""
    words = set()
    for page in pages:
        for first_cell, *explanation in table_rows(page):
            if any(explanation):
                words.update(re.findall(r"`(\w+)", first_cell))
    return words


def unexplained_reasons(files_by_reason, pages):
    explained = explained_in(*pages) | NOT_REASONS
    return {reason: file for reason, file in files_by_reason.items() if reason not in explained}


def reason_enums():
    classes = [value for value in vars(reasons).values() if isinstance(value, type) and issubclass(value, Enum)]
    return [enum for enum in classes if enum.__module__ == reasons.__name__]


@pytest.fixture(scope="module")
def reasons_in_source():
    """The sandbox is left out, because it imitates the kubelet and so has the kubelet's reasons."""
    sources = {}
    for path in SOURCE.rglob("*.py"):
        if not path.is_relative_to(SOURCE / "sandbox"):
            sources[str(path.relative_to(SOURCE))] = path.read_text()
    return find_reasons(sources)


@pytest.mark.parametrize("enum", [*reason_enums(), ChangeType], ids=lambda enum: enum.__name__)
def test_every_enumerated_reason_has_a_row_in_the_troubleshooting_page(enum):
    assert {member.value for member in enum} - explained_in(PAGES["reference/troubleshooting.md"]) == set()


def test_every_reason_in_the_source_has_a_row_in_the_manual(reasons_in_source):
    advice = "give each of these a row in the manual, or add it to NOT_REASONS"
    assert unexplained_reasons(reasons_in_source, PAGES.values()) == {}, advice


def test_a_reason_is_noticed_if_the_manual_only_mentions_it(reasons_in_source, tmp_path):
    """These are the reasons of a problem, of a device, of a refusal and of an Event."""
    removed = {"DanglingLink", "Flapping", "HandOver", "PinSatisfied"}
    text = PAGES["reference/troubleshooting.md"].read_text()
    for reason in removed:
        text = text.replace(f"\n| `{reason}`", f"\nSee `{reason}`")
    page = tmp_path / "troubleshooting.md"
    page.write_text(text)
    assert removed <= unexplained_reasons(reasons_in_source, [page]).keys()
    assert not removed & unexplained_reasons(reasons_in_source, [PAGES["reference/troubleshooting.md"]]).keys()


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("def check(): return report('FanStopped' if stopped else None)", "FanStopped"),
        ("def check(): return [('NUMAUnknown', message)]", "NUMAUnknown"),
        ("any_name = 'Overheated'", "Overheated"),
        ("class Anything(StrEnum):\n  HOT = 'Overheated'", "Overheated"),
        ("def check(): return row.replace(reason='Overheated')", "Overheated"),
        ("def check(): return {'reason': 'Overheated'}", "Overheated"),
        ("class Note:\n  text: str\n  reason: str\ndef check(): return Note('Hot', 'Overheated')", "Overheated"),
    ],
)
def test_a_new_reason_is_noticed_however_the_source_writes_it(source, reason):
    assert unexplained_reasons(find_reasons({"new.py": source}), PAGES.values()) == {reason: "new.py"}


def test_forward_references_and_messages_are_not_taken_for_reasons():
    source = "def copy(hold: 'PastHold') -> 'PastHold':\n  log('Copying', 'the DeviceHistory is full')"
    assert find_reasons({"new.py": source}) == {}
