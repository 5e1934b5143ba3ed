"""Starts, follows and records the runs of a cordon's test, and lifts the cordon.

All progress is in the cordon's status and in the Job, so another replica can take over between any two writes. A Job is
created before the status lists it, and its name follows from that status, so no run happens twice.
"""

from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

from devledger.api import names
from devledger.api.cordon import CordonPhase, CordonStatus, DeviceCordon
from devledger.api.core import Pod
from devledger.api.kinds import DeviceBinding
from devledger.api.model import Json
from devledger.api.retest import MAX_LISTED_RUNS, RetestRun, RunResult, find_running
from devledger.api.status import ChangeType, ServedBy, Via
from devledger.cluster import kinds
from devledger.cluster.client import Client
from devledger.cluster.errors import BadRequestError, ConflictError, ForbiddenError, InvalidError, NotFoundError
from devledger.controller.blocking.handover import prepare_test_pod
from devledger.controller.blocking.image import NoBlockerImageError, find_blocker_image
from devledger.controller.cordons.log import CordonLogWriter
from devledger.controller.device_classes import fetch_class_names
from devledger.controller.retests import claim, job, plan
from devledger.controller.retests.judge import Ending, Evidence, judge_run
from devledger.controller.retests.plan import Action
from devledger.controller.settings import OperatorSettings
from devledger.reactions.facts import NodeFacts
from devledger.runtime.clock import Clock

_MAX_MESSAGE_LENGTH = 512
_CORDONS_BEFORE_JUDGEMENT = 3
_REPEAT_WINDOW = timedelta(days=30)


class _CannotStartError(Exception):
    """A run cannot be started until a person has changed something."""


_REFUSALS = (_CannotStartError, NoBlockerImageError, BadRequestError, ForbiddenError, InvalidError, NotFoundError)


class Tester:
    def __init__(self, client: Client, options: OperatorSettings, log: CordonLogWriter, clock: Clock) -> None:
        self._client = client
        self._options = options
        self._namespace = options.namespace
        self._log = log
        self._clock = clock

    async def advance(self, cordon: DeviceCordon, node: NodeFacts | None, status: CordonStatus) -> CordonStatus:
        """Takes the cordon's test one step further, and returns `status` with the test's progress added."""
        status = status.replace(tests=cordon.status.tests)
        if running := find_running(cordon.status.tests):
            return _with_run(status, await self._follow(cordon, running))
        if node is None:
            return status

        step = plan.plan_step(cordon, status, node)
        if step.action is Action.START:
            assert step.row is not None
            return _with_run(status, await self._start(cordon, node, step.row.id, step.row.resource or ""))
        if step.action is Action.LIFT:
            await self._lift(cordon, node)
            return cordon.status
        if step.message:
            return status.replace(message=f"{status.message}; {step.message}")
        return status

    async def _lift(self, cordon: DeviceCordon, node: NodeFacts) -> None:
        """The cordon that has the results goes last, since the others would run the test again without it."""
        for sharer in sorted(
            plan.list_sharers(cordon, node), key=lambda sharer: len(plan.list_runs_of_request(sharer))
        ):
            try:
                preconditions = {"resourceVersion": sharer.metadata.resource_version}
                await self._client.delete(kinds.CORDONS, sharer.metadata.name, preconditions=preconditions)
            except ConflictError:
                return  # The watch is about to report the edit, which queues the node again.

    async def _follow(self, cordon: DeviceCordon, run: RetestRun) -> RetestRun:
        evidence = await self._fetch_evidence(run)
        ending = judge_run(run, evidence, self._clock.now())
        if ending is None and run not in plan.list_runs_of_request(cordon):
            ending = Ending(RunResult.CANCELLED, "was cancelled, since the cordon no longer asks for it")
        if ending is None:
            return run
        if evidence.job and not (evidence.pod and evidence.pod.ended) and ending.result is not RunResult.TIMED_OUT:
            # Unlike a deletion, this stops the pod and keeps the Job's Events.
            await self._client.patch(kinds.JOBS, run.job, {"spec": {"activeDeadlineSeconds": 1}}, self._namespace)
        return await self._finish(cordon, run, ending._replace(message=f"{ending.message} (Job {run.job})"))

    async def _finish(self, cordon: DeviceCordon, run: RetestRun, ending: Ending) -> RetestRun:
        now = self._clock.now()
        finished = run.replace(result=ending.result, message=ending.message[:_MAX_MESSAGE_LENGTH], finished_at=now)
        await self._log.record_test(cordon, run.job, now, finished.describe())
        return finished

    async def _fetch_evidence(self, run: RetestRun) -> Evidence:
        stored_job = await self._client.get(kinds.JOBS, run.job, self._namespace)
        if stored_job is None:
            return Evidence(None)
        selector = f"batch.kubernetes.io/controller-uid={stored_job['metadata']['uid']}"
        pods = [pod async for pod in self._client.items(kinds.PODS, self._namespace, labels=selector)]
        if not pods:
            return Evidence(stored_job)
        pod = Pod.model_validate(pods[0])
        stored_binding = await self._client.get(kinds.BINDINGS, pod.name, self._namespace)
        if stored_binding is None or stored_binding["spec"]["podUID"] != pod.uid or "status" not in stored_binding:
            return Evidence(stored_job, pod)
        return Evidence(stored_job, pod, DeviceBinding.model_validate(stored_binding))

    async def _start(self, cordon: DeviceCordon, node: NodeFacts, device_id: str, resource: str) -> RetestRun:
        request = cordon.spec.test
        assert request is not None
        job_name = plan.name_next_job(cordon)
        run_number = len(plan.list_runs_of_request(cordon)) + 1
        run = RetestRun(
            request=request.id,
            cron_job=request.from_cron_job,
            job=job_name,
            device=device_id,
            resource=resource,
            result=RunResult.RUNNING,
            message=f"is running (Job {job_name}, run {run_number} of {request.passes})",
            started_at=self._clock.now(),
        )
        if request.id == cordon.spec.by and await self._is_cordoned_too_often(cordon, node):
            message = (
                f"was skipped, since {cordon.spec.by} has cordoned the device {_CORDONS_BEFORE_JUDGEMENT} times "
                f"in {_REPEAT_WINDOW.days} days; a person must judge it"
            )
            return await self._finish(cordon, run, Ending(RunResult.SKIPPED, message))
        try:
            new_job = await self._prepare_job(cordon, node, run)
            with suppress(ConflictError):  # An earlier attempt has created the Job.
                await self._client.create(kinds.JOBS, new_job)
        except _REFUSALS as error:
            return await self._finish(cordon, run, Ending(RunResult.NOT_STARTED, f"could not start: {error}"))
        return run

    async def _is_cordoned_too_often(self, cordon: DeviceCordon, node: NodeFacts) -> bool:
        since = self._clock.now() - _REPEAT_WINDOW
        cordon_uids = {cordon.metadata.uid}
        for entry in await self._log.read(node.name):
            if entry.type is not ChangeType.CORDONED or entry.time < since or entry.by != cordon.spec.by:
                continue
            if entry.hardware_id and cordon.spec.hardware_id:
                is_same_device = entry.hardware_id == cordon.spec.hardware_id
            else:
                is_same_device = entry.device == cordon.spec.device
            if is_same_device:
                cordon_uids.add(entry.cordon_uid)
        return len(cordon_uids) >= _CORDONS_BEFORE_JUDGEMENT

    async def _prepare_job(self, cordon: DeviceCordon, node: NodeFacts, run: RetestRun) -> Json:
        """Returns the run's Job, whose pod asks for the device in the way that the device is served."""
        cron_job = await self._client.get(kinds.CRON_JOBS, run.cron_job, self._namespace)
        if cron_job is None:
            raise _CannotStartError(f"{self._namespace} has no CronJob {run.cron_job}")
        if not cron_job["spec"].get("suspend"):
            raise _CannotStartError(f"the CronJob {run.cron_job} is not suspended")
        new_job = job.build_job(cron_job["spec"]["jobTemplate"], cordon, run, node.name, self._namespace)
        pod_template = new_job["spec"]["template"]
        pod_spec = pod_template["spec"]

        serving = _find_serving(node, run.resource)
        if serving.via_dra:
            if serving.by_devledger:
                class_names = await fetch_class_names(self._client, [run.resource])
                devices = claim.build_own_devices(run.resource, run.device, class_names[run.resource])
            else:
                entry = await self._fetch_slice_entry(node, run)
                devices = claim.build_other_devices(run.resource, entry, await self._fetch_users_claim(pod_spec))
            await self._create_claim_template(cordon, run, devices)
            job.ask_by_claim(pod_spec, run.job)
        elif serving.by_devledger:
            job.ask_by_limit(pod_spec, names.build_retest_alias(run.resource, run.device))
        else:
            job.ask_by_limit(pod_spec, run.resource)
            image = await find_blocker_image(self._client, self._options)
            new_job["spec"]["template"] = prepare_test_pod(pod_template, cordon.metadata.uid or "", node.name, image)
        return new_job

    async def _fetch_slice_entry(self, node: NodeFacts, run: RetestRun) -> Json:
        fields = f"spec.nodeName={node.name},spec.driver={run.resource}"
        slices = [listed async for listed in self._client.items(kinds.SLICES, fields=fields)]
        for report in node.status.blocking:
            for cordoned in report.cordoned:
                entry = claim.find_slice_entry(slices, cordoned.kubelet_id)
                if entry and (report.resource, cordoned.device) == (run.resource, run.device):
                    return entry
        raise _CannotStartError(f"no ResourceSlice of {run.resource} on {node.name} has the device")

    async def _fetch_users_claim(self, pod_spec: Json) -> Json:
        """Returns the `devices` of the first ResourceClaimTemplate that the CronJob's pod names, if it names any."""
        for pod_claim in pod_spec.get("resourceClaims", ()):
            if name := pod_claim.get("resourceClaimTemplateName"):
                template = await self._client.get(kinds.CLAIM_TEMPLATES, name, self._namespace)
                if template is None:
                    raise _CannotStartError(f"{self._namespace} has no ResourceClaimTemplate {name}")
                devices: Json = template["spec"]["spec"].get("devices", {})
                return devices
        return {}

    async def _create_claim_template(self, cordon: DeviceCordon, run: RetestRun, devices: Json) -> None:
        """A claim that is made from a template frees its device as soon as the pod ends."""
        template = {
            "metadata": job.build_metadata(cordon, run, self._namespace),
            "spec": {"spec": {"devices": devices}},
        }
        if not claim.has_toleration(await self._create_or_get(template)):
            raise _CannotStartError("only a taint can keep other pods off the device, and DRADeviceTaints is off")

    async def _create_or_get(self, claim_template: Json) -> Json:
        try:
            return await self._client.create(kinds.CLAIM_TEMPLATES, claim_template)
        except ConflictError:
            stored = await self._client.get(kinds.CLAIM_TEMPLATES, claim_template["metadata"]["name"], self._namespace)
            if stored is None:
                raise
            return stored


class _Serving(NamedTuple):
    by_devledger: bool
    via_dra: bool


def _find_serving(node: NodeFacts, resource: str) -> _Serving:
    for listed in node.status.resources:
        if listed.name == resource and listed.served_by is ServedBy.DEVLEDGER:
            return _Serving(by_devledger=True, via_dra=listed.via is Via.DRA)
    return _Serving(by_devledger=False, via_dra=not names.is_extended_resource(resource))


def _with_run(status: CordonStatus, run: RetestRun) -> CordonStatus:
    """Adds or replaces the run. The phase `Testing` promises as much as `Cordoned`, so it replaces no other phase."""
    earlier_runs = [listed for listed in status.tests if listed.job != run.job]
    status = status.replace(tests=[*earlier_runs, run][-MAX_LISTED_RUNS:])
    if run.result is RunResult.RUNNING and status.phase is CordonPhase.CORDONED:
        return status.replace(phase=CordonPhase.TESTING, message=run.describe())
    return status.replace(message=f"{status.message}; {run.describe()}")
