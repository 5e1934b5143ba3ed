"""What `doctor` and `cleanup` read about the archive's pod and volume, which the archive itself cannot report."""

from collections.abc import Iterable
from contextlib import suppress

from pydantic import AliasPath, Field

from devledger.api import archive
from devledger.api.core import CoreModel
from devledger.api.wording import format_short_list
from devledger.cluster import kinds
from devledger.cluster.errors import ForbiddenError
from devledger.queries.checks import Finding, Level
from devledger.queries.reader import Reader

_DEFAULT_CLASS_ANNOTATION = "storageclass.kubernetes.io/is-default-class"
_TURN_OFF = "To do without the archive, set `archive.enabled: false`, or run `kubectl delete -k manifests/archive`."


class VolumeClaim(CoreModel):
    storage_class: str | None = Field(default=None, validation_alias=AliasPath("spec", "storageClassName"))
    phase: str = Field(default="Pending", validation_alias=AliasPath("status", "phase"))


class StorageClass(CoreModel):
    name: str = Field(validation_alias=AliasPath("metadata", "name"))
    annotations: dict[str, str] = Field(default_factory=dict, validation_alias=AliasPath("metadata", "annotations"))

    @property
    def is_default(self) -> bool:
        return self.annotations.get(_DEFAULT_CLASS_ANNOTATION) == "true"


class PersistentVolume(CoreModel):
    name: str = Field(validation_alias=AliasPath("metadata", "name"))
    claim_name: str = Field(default="", validation_alias=AliasPath("spec", "claimRef", "name"))
    reclaim_policy: str = Field(default="", validation_alias=AliasPath("spec", "persistentVolumeReclaimPolicy"))
    phase: str = Field(default="", validation_alias=AliasPath("status", "phase"))


async def list_retained_volumes(cluster: Reader) -> list[str]:
    """Returns the names of the volumes that hold an archive's data, and whose claim has been deleted."""
    volume_names = []
    async for volume in cluster.read(PersistentVolume, kinds.VOLUMES):
        if volume.claim_name == archive.NAME and volume.phase == "Released" and volume.reclaim_policy == "Retain":
            volume_names.append(volume.name)
    return volume_names


async def check_retained_volumes(cluster: Reader) -> list[Finding]:
    """Warns of an earlier installation's data, which the present archive does not have."""
    findings = []
    with suppress(ForbiddenError):
        for name in await list_retained_volumes(cluster):
            remedy = (
                f"""To use it, remove the archive, run `kubectl patch pv {name} -p '{{"spec":{{"claimRef":"""
                """{"uid":null}}}'`, and install the archive again. To delete it, set its reclaim policy to Delete."""
            )
            message = "holds the data of an earlier archive, which the present one does not use"
            findings.append(Finding(level=Level.WARNING, subject=f"pv/{name}", message=message, remedy=remedy))
    return findings


async def diagnose_unregistered_archive(cluster: Reader, namespace: str) -> Finding:
    """Says why an archive that is installed has no APIService."""
    claim = await cluster.get(VolumeClaim, kinds.VOLUME_CLAIMS, archive.NAME, namespace)
    if claim and claim.phase != "Bound":
        classes = [storage_class async for storage_class in cluster.read(StorageClass, kinds.STORAGE_CLASSES)]
        return describe_unbound_claim(claim, classes, namespace)
    return Finding(
        level=Level.PROBLEM,
        subject=f"deployment/{archive.NAME}",
        message="is installed, but its API is not registered: its pod is down, or the API server cannot reach it",
        remedy=(
            f"Read `kubectl -n {namespace} describe pod -l app.kubernetes.io/component=archive`, and the pod's log. "
            f"If the pod is ready, let the API server reach its port 9444, and restart it. {_TURN_OFF}"
        ),
    )


def describe_unbound_claim(claim: VolumeClaim, classes: Iterable[StorageClass], namespace: str) -> Finding:
    is_default_by_name = {storage_class.name: storage_class.is_default for storage_class in classes}
    alternatives = (
        f"Or delete the claim, and set the chart's `archive.volume.storageClassName`, or `archive.databaseSecret` "
        f"for PostgreSQL. {_TURN_OFF}"
    )
    if not claim.storage_class and not any(is_default_by_name.values()):
        cause = "the cluster has no default StorageClass"
        choice = format_short_list(is_default_by_name) or "none is installed yet"
        annotate = f"kubectl annotate storageclass NAME {_DEFAULT_CLASS_ANNOTATION}=true --overwrite"
        remedy = f"Make a StorageClass ({choice}) the default with `{annotate}`. {alternatives}"
    elif claim.storage_class and claim.storage_class not in is_default_by_name:
        cause = f"the StorageClass {claim.storage_class} does not exist"
        remedy = f"Create that StorageClass. {alternatives}"
    else:
        cause = f"its claim is {claim.phase}"
        remedy = f"Read the Events in `kubectl -n {namespace} describe pvc {archive.NAME}`. {_TURN_OFF}"
    message = f"the archive cannot start, because {cause}. Until it does, only each node's latest holds are kept"
    return Finding(level=Level.PROBLEM, subject=f"pvc/{archive.NAME}", message=message, remedy=remedy)
