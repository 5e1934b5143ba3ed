"""The kinds that devledger reads or writes, and their paths on the API server."""

from dataclasses import dataclass, replace
from urllib.parse import quote

from devledger.api import archive, names


@dataclass(frozen=True, slots=True)
class Kind:
    api_version: str
    kind: str
    plural: str

    def path(self, namespace: str | None = None, name: str | None = None, subresource: str | None = None) -> str:
        """Returns the URL path of an object or a collection. Each part is quoted, so a name stays one segment."""
        path = "/api/v1" if self.api_version == "v1" else f"/apis/{self.api_version}"
        if namespace:
            path += "/namespaces/" + quote(namespace, safe="")
        for segment in (self.plural, name, subresource):
            if segment:
                path += "/" + quote(segment, safe="")
        return path


# devledger's custom resources.
INVENTORIES = Kind(names.API_VERSION, "DeviceInventory", "deviceinventories")
PROFILES = Kind(names.API_VERSION, "DeviceProfile", "deviceprofiles")
BINDINGS = Kind(names.API_VERSION, "DeviceBinding", "devicebindings")
HISTORIES = Kind(names.API_VERSION, "DeviceHistory", "devicehistories")
CORDONS = Kind(names.API_VERSION, "DeviceCordon", "devicecordons")
HANDLERS = Kind(names.API_VERSION, "DeviceHandler", "devicehandlers")

# The archive serves these as an aggregated API. They exist only where it is installed.
HOLDS = Kind(archive.API_VERSION, "DeviceHold", "deviceholds")
USAGES = Kind(archive.API_VERSION, "DeviceUsage", "deviceusages")
SUSPECTS = Kind(archive.API_VERSION, "DeviceSuspect", "devicesuspects")
CHANGES = Kind(archive.API_VERSION, "DeviceChange", "devicechanges")
ARCHIVE_GAPS = Kind(archive.API_VERSION, "ArchiveGap", "archivegaps")
ARCHIVE_STATUSES = Kind(archive.API_VERSION, "ArchiveStatus", "archivestatuses")
FREE_DEVICES = Kind(archive.API_VERSION, "FreeDevice", "freedevices")
CAPACITIES = Kind(archive.API_VERSION, "DeviceCapacity", "devicecapacities")

# Kubernetes' own kinds.
EVENTS = Kind("v1", "Event", "events")
NAMESPACES = Kind("v1", "Namespace", "namespaces")
NODES = Kind("v1", "Node", "nodes")
PODS = Kind("v1", "Pod", "pods")
VOLUMES = Kind("v1", "PersistentVolume", "persistentvolumes")
VOLUME_CLAIMS = Kind("v1", "PersistentVolumeClaim", "persistentvolumeclaims")
QUOTAS = Kind("v1", "ResourceQuota", "resourcequotas")
SECRETS = Kind("v1", "Secret", "secrets")
JOBS = Kind("batch/v1", "Job", "jobs")
CRON_JOBS = Kind("batch/v1", "CronJob", "cronjobs")
API_SERVICES = Kind("apiregistration.k8s.io/v1", "APIService", "apiservices")
SELF_REVIEWS = Kind("authentication.k8s.io/v1", "SelfSubjectReview", "selfsubjectreviews")
TOKEN_REVIEWS = Kind("authentication.k8s.io/v1", "TokenReview", "tokenreviews")
ACCESS_REVIEWS = Kind("authorization.k8s.io/v1", "SubjectAccessReview", "subjectaccessreviews")
CLUSTER_ROLES = Kind("rbac.authorization.k8s.io/v1", "ClusterRole", "clusterroles")
STORAGE_CLASSES = Kind("storage.k8s.io/v1", "StorageClass", "storageclasses")
LEASES = Kind("coordination.k8s.io/v1", "Lease", "leases")
CLAIMS = Kind("resource.k8s.io/v1", "ResourceClaim", "resourceclaims")
CLAIM_TEMPLATES = Kind("resource.k8s.io/v1", "ResourceClaimTemplate", "resourceclaimtemplates")
DEVICE_CLASSES = Kind("resource.k8s.io/v1", "DeviceClass", "deviceclasses")
SLICES = Kind("resource.k8s.io/v1", "ResourceSlice", "resourceslices")
TAINT_RULES = Kind("resource.k8s.io/v1", "DeviceTaintRule", "devicetaintrules")
DISRUPTION_BUDGETS = Kind("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets")
PRIORITY_CLASSES = Kind("scheduling.k8s.io/v1", "PriorityClass", "priorityclasses")
CRDS = Kind("apiextensions.k8s.io/v1", "CustomResourceDefinition", "customresourcedefinitions")
WEBHOOKS = Kind("admissionregistration.k8s.io/v1", "MutatingWebhookConfiguration", "mutatingwebhookconfigurations")

TAINT_RULE_VERSIONS = (
    TAINT_RULES,
    replace(TAINT_RULES, api_version="resource.k8s.io/v1beta2"),
    replace(TAINT_RULES, api_version="resource.k8s.io/v1alpha3"),
)
"""The kind has a different version in nearly every Kubernetes release. The newest comes first."""
