"""The query behind `devledger why`: who is at fault for the failure of a pod, or of an owner's pods.

This module finds the holds that a name stands for, and gathers what else the user may read: the pods that still exist,
the gaps in the record, and the ranking of suspects. `history/why/` draws the conclusion.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import partial

from pydantic import AliasPath, Field

from devledger.api.core import CoreModel, Pod
from devledger.api.errors import InputError
from devledger.api.model import Time
from devledger.api.wording import format_short_list
from devledger.cluster import kinds
from devledger.cluster.errors import ForbiddenError
from devledger.history.filters import Filter
from devledger.history.outcomes import Outcome
from devledger.history.owners import POD_KIND_NAMES, expand_owner, workload_of
from devledger.history.records import HoldRecord
from devledger.history.trials import Suspect
from devledger.history.why.case import Case, Diagnosis, Verdict
from devledger.history.why.subject import add_failed_pods, get_creation_time, list_earlier_holds, split_into_runs
from devledger.history.why.verdict import diagnose
from devledger.queries.past import HistorySource, run_with_history_source
from devledger.queries.query import Answer, Gap, GapReason
from devledger.queries.reader import Reader

_MOST_HOLDS = 5000
_RANKED_BEFORE = timedelta(days=30)
_RANKED_AFTER = timedelta(days=1)
"""The suspects are those of the time around the failure. A card that went bad much later did not cause it."""


class _Job(CoreModel):
    created_at: Time = Field(validation_alias=AliasPath("metadata", "creationTimestamp"))
    failed_pods: int = Field(default=0, validation_alias=AliasPath("status", "failed"))


@dataclass(frozen=True)
class _Subject:
    """One pod's name or one owner, in one namespace."""

    namespace: str
    name: str
    is_pod: bool

    def __str__(self) -> str:
        return f"Pod/{self.name}" if self.is_pod else self.name


@dataclass(frozen=True)
class Why:
    """Answers with one `Diagnosis`, or with none if nothing of that name is known."""

    name: str
    """A pod's name or UID, or an owner as KIND/NAME. A name without a kind may be either."""
    namespace: str | None = None
    until: datetime | None = None
    """If this is set, the latest run that started before it is judged."""
    everywhere: bool = False
    """Whether the user asked for all namespaces. Otherwise the kubeconfig's namespace is preferred."""

    async def answer(self, cluster: Reader) -> Answer[Diagnosis]:
        work = partial(self.answer_from_source, cluster=cluster)
        wanted = Filter(namespace=self.namespace)
        return await run_with_history_source(cluster, wanted, work, everywhere=self.everywhere, ranks_fleet=True)

    async def answer_from_source(self, past: HistorySource, cluster: Reader | None = None) -> Answer[Diagnosis]:
        """The source must have the holds of all pods, for the ranking. Saved files come without a `cluster`."""
        namespace = self.namespace or past.namespace
        own_namespace = cluster.client.namespace if cluster and not self.everywhere else None
        holds_by_subject = await self._find_subjects(past, namespace)
        subject = self._choose_subject(list(holds_by_subject), own_namespace)
        holds = holds_by_subject[subject] if subject else []
        pod_namespace = subject.namespace if subject else namespace or own_namespace
        pods = await self._read_related_pods(cluster, pod_namespace, holds)
        subject = subject or self._choose_subject(self._find_subjects_among_pods(pods), own_namespace)

        case = None
        if subject and subject.is_pod:
            case = await self._build_case_of_pod(past, cluster, subject, holds, pods)
        elif subject:
            case = await self._build_case_of_owner(cluster, subject, holds, pods)
        if case is None:
            gaps = await past.find_gaps(Filter(namespace=namespace, until=self.until))
            return Answer([], gaps, found=False, why_empty=self._describe_absence(subject), source=past.source)

        gaps = await _find_gaps(past, case)
        case = replace(case, may_lack_failures=any(_may_hide_failure(gap, case) for gap in gaps))
        diagnosis = diagnose(case)
        # The ranking is slow, and cannot overturn direct evidence against the hardware or the cluster.
        if diagnosis.first_failure and diagnosis.verdict in (Verdict.UNKNOWN, Verdict.WORKLOAD):
            failed_at = diagnosis.first_failure.time or max(hold.ended_at or hold.started_at for hold in case.own_holds)
            diagnosis = diagnose(replace(case, suspects=await _find_suspects(past, case.namespace, failed_at)))
        return Answer([diagnosis], gaps, source=past.source)

    @property
    def _pod_name(self) -> str | None:
        kind, slash, name = self.name.rpartition("/")
        return name if not slash or kind.lower() in POD_KIND_NAMES else None

    @property
    def _owners(self) -> tuple[str, ...]:
        kind, _, _ = self.name.rpartition("/")
        return () if kind.lower() in POD_KIND_NAMES else expand_owner(self.name)

    async def _find_subjects(self, past: HistorySource, namespace: str | None) -> dict[_Subject, list[HoldRecord]]:
        holds_by_subject: dict[_Subject, list[HoldRecord]] = {}
        if self._pod_name:
            for hold in await past.tier.holds(Filter(namespace=namespace, pod=self._pod_name), _MOST_HOLDS):
                holds_by_subject.setdefault(_Subject(hold.namespace, hold.pod, is_pod=True), []).append(hold)
        if owners := self._owners:
            wanted = Filter(namespace=namespace, owners=owners)
            holds = await past.tier.holds(wanted, _MOST_HOLDS)
            if self.until and len(holds) == _MOST_HOLDS:
                holds = await past.tier.holds(wanted.replace(until=self.until), _MOST_HOLDS)
            for hold in holds:
                owner = hold.owner if hold.owner in owners else hold.workload
                holds_by_subject.setdefault(_Subject(hold.namespace, owner or "", is_pod=False), []).append(hold)
        return holds_by_subject

    async def _read_related_pods(
        self, cluster: Reader | None, namespace: str | None, holds: Sequence[HoldRecord]
    ) -> list[Pod]:
        """Returns the pods that the name may stand for, and the others of the same controller.

        The pods only add detail, so a user who may not list them still gets an answer.
        """
        if cluster is None or namespace is None:
            return []
        owners = {*self._owners, *(hold.owner for hold in holds)}
        pods = await self._read_pods_of_owners(cluster, namespace, owners)
        for pod in pods:
            if self._pod_name in (pod.name, pod.uid) and pod.controller and str(pod.controller) not in owners:
                # The pod has failed before it got a device, so only now is its controller known.
                return await self._read_pods_of_owners(cluster, namespace, {*owners, str(pod.controller)})
        return pods

    async def _read_pods_of_owners(self, cluster: Reader, namespace: str, owners: set[str | None]) -> list[Pod]:
        """Keeps only the named pod and those of the owners, because a namespace may have tens of thousands."""
        pods = []
        with suppress(ForbiddenError):
            async for pod in cluster.read(Pod, kinds.PODS, namespace):
                if self._pod_name in (pod.name, pod.uid) or not owners.isdisjoint(_list_owners(pod)):
                    pods.append(pod)
        return pods

    def _find_subjects_among_pods(self, pods: Sequence[Pod]) -> list[_Subject]:
        subjects = []
        for pod in pods:
            if self._pod_name in (pod.name, pod.uid):
                subjects.append(_Subject(pod.namespace, pod.name, is_pod=True))
            for owner in _list_owners(pod):
                if owner in self._owners:
                    subjects.append(_Subject(pod.namespace, owner, is_pod=False))
        return list(dict.fromkeys(subjects))

    def _choose_subject(self, subjects: Sequence[_Subject], own_namespace: str | None) -> _Subject | None:
        """Raises an InputError if the name stands for several things."""
        subjects = [subject for subject in subjects if subject.namespace == own_namespace] or subjects
        namespaces = sorted({subject.namespace for subject in subjects})
        if len(namespaces) > 1:
            raise InputError(f'NAME: "{self.name}" ran in {format_short_list(namespaces)}; choose a namespace with -n')
        if len(subjects) > 1:
            raise InputError(f'NAME: "{self.name}" may be {" or ".join(sorted(map(str, subjects)))}; name one of them')
        return subjects[0] if subjects else None

    def _keep_until(self, runs: Sequence[Sequence[HoldRecord]]) -> list[Sequence[HoldRecord]]:
        return [run for run in runs if self.until is None or min(hold.started_at for hold in run) < self.until]

    async def _build_case_of_owner(
        self, cluster: Reader | None, subject: _Subject, holds: Sequence[HoldRecord], pods: Sequence[Pod]
    ) -> Case | None:
        own_pods = [pod for pod in pods if subject.name in _list_owners(pod)]
        job = await _read_job(cluster, subject.namespace, subject.name)
        created_at = job.created_at if job else None
        runs = self._keep_until(split_into_runs(add_failed_pods(holds, own_pods), created_at))
        if not runs:
            return None
        is_present_run = created_at is not None and get_creation_time(runs[-1][-1]) >= created_at
        return Case(
            name=str(subject),
            holds=runs[-1],
            earlier_holds=list_earlier_holds(runs),
            recreated_at=None if is_present_run or self.until else created_at,
            failed_pod_count=job.failed_pods if job and is_present_run else None,
            live_pods={pod.uid: pod for pod in own_pods},
        )

    async def _build_case_of_pod(
        self,
        past: HistorySource,
        cluster: Reader | None,
        subject: _Subject,
        holds: Sequence[HoldRecord],
        pods: Sequence[Pod],
    ) -> Case | None:
        own_pods = [pod for pod in pods if self._pod_name in (pod.name, pod.uid)]
        namesakes = sorted(
            add_failed_pods(holds, own_pods), key=lambda hold: (get_creation_time(hold), hold.started_at)
        )
        runs = self._keep_until([[hold] for hold in namesakes])
        if not runs:
            return None
        (hold,) = runs[-1]
        successors = [pod.created_at for pod in own_pods if pod.uid != hold.pod_uid and not self.until]
        return Case(
            name=str(subject),
            holds=[hold, *await _find_siblings(past, cluster, hold)],
            pod=hold,
            earlier_holds=list_earlier_holds(runs),
            recreated_at=successors[0] if successors else None,
            live_pods={pod.uid: pod for pod in pods},
        )

    def _describe_absence(self, subject: _Subject | None) -> str:
        if subject and not self.until:
            return f"{subject} exists, but has had no device; if a pod waits for one, `devledger explain` says why"
        return f'no pod or owner "{self.name}" is known to have had a device; `devledger history` lists those that did'


def _list_owners(pod: Pod) -> list[str]:
    """Returns the pod's controller, and that controller's Deployment or CronJob."""
    if pod.controller is None or pod.created_at is None:
        return []
    workload = workload_of(str(pod.controller), pod.created_at)
    return [str(pod.controller), workload] if workload else [str(pod.controller)]


async def _read_job(cluster: Reader | None, namespace: str, owner: str) -> _Job | None:
    """Returns the owner, if it is a Job that still exists."""
    kind, _, name = owner.partition("/")
    if cluster and kind == kinds.JOBS.kind:
        with suppress(ForbiddenError):
            job = await cluster.client.get(kinds.JOBS, name, namespace)
            return cluster.parse(_Job, kinds.JOBS, job) if job else None
    return None


async def _find_siblings(past: HistorySource, cluster: Reader | None, hold: HoldRecord) -> list[HoldRecord]:
    """Returns the other pods of the same run of the pod's controller."""
    if hold.owner is None:
        return []
    holds = await past.tier.holds(Filter(namespace=hold.namespace, owners=(hold.owner,)), _MOST_HOLDS)
    others = [other for other in holds if other.pod_uid != hold.pod_uid]
    job = await _read_job(cluster, hold.namespace, hold.owner)
    created_at = job.created_at if job else None
    (run,) = [run for run in split_into_runs([hold, *others], created_at) if hold in run]
    return [other for other in run if other is not hold]


async def _find_gaps(past: HistorySource, case: Case) -> list[Gap]:
    """Returns the gaps of the period in which the pods ran."""
    since = min(get_creation_time(hold) for hold in case.own_holds)
    ends = [hold.ended_at for hold in case.own_holds if hold.ended_at]
    until = max(ends) + timedelta(seconds=1) if len(ends) == len(case.own_holds) else None
    node = case.pod.node if case.pod else None
    gaps = await past.find_gaps(Filter(namespace=case.namespace, node=node, since=since, until=until))
    if len(case.holds) >= _MOST_HOLDS:
        gaps.append(Gap(GapReason.LIST_CUT, f"Only the latest {_MOST_HOLDS:,} pods were evaluated."))
    return gaps


def _may_hide_failure(gap: Gap, case: Case) -> bool:
    """A stale record may hide the end of a running pod. Only an owner can also have pods that are missing entirely."""
    unseen_nodes = {hold.node for hold in case.own_holds if hold.ended_at is None}
    if gap.reason is GapReason.NOT_READY:
        return gap.node in unseen_nodes
    if case.pod:
        is_unconfirmed = bool(unseen_nodes) and case.pod.pod_uid not in case.live_pods
        return gap.reason is GapReason.ARCHIVE_BEHIND and is_unconfirmed
    if case.failed_pod_count is not None:
        unsuccessful = [hold for hold in case.holds if hold.ended_at and hold.outcome != Outcome.SUCCEEDED]
        return case.failed_pod_count > len(unsuccessful)
    return gap.reason is not GapReason.ARCHIVE_DOWN  # The histories then stand in, and report their own gaps.


async def _find_suspects(past: HistorySource, namespace: str, failed_at: datetime) -> list[Suspect]:
    """Ranks the whole fleet if the user may read it, and otherwise the namespace's own holds."""
    period = Filter(namespace=past.namespace, since=failed_at - _RANKED_BEFORE, until=failed_at + _RANKED_AFTER)
    try:
        ranking = await past.tier.suspects(period)
    except ForbiddenError:
        ranking = await past.tier.suspects(period.replace(namespace=namespace))
    return [row for row in ranking.devices if row.suspect or row.undecided]
