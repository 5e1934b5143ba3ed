"""Labels, annotations and other names that users and other programs rely on."""

import hashlib
import re

GROUP = "devledger.io"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"

DEFAULT_NAMESPACE = "devledger-system"
AGENT_MANAGER = "devledger-agent"
OPERATOR_MANAGER = "devledger-operator"
OPERATOR_LEASE = "devledger-operator"
AGENT_LEASE_PREFIX = "agent-"
# The DeviceHistory that belongs to no node. It tells until when the histories that the operator deleted had holds.
EXPIRED_HISTORIES = f"expired.{GROUP}"

DEVICE_LABEL_PREFIX = f"device.{GROUP}/"
MODEL_LABEL_PREFIX = f"model.{GROUP}/"
EXCLUDED_LABEL_PREFIX = f"excluded.{GROUP}/"
INVITED_LABEL_PREFIX = f"invited.{GROUP}/"
USE_ANNOTATION = f"{GROUP}/use"
AVOID_ANNOTATION = f"{GROUP}/avoid"
EXCLUSIVE_ANNOTATION = f"{GROUP}/exclusive"
SELECT_ANNOTATION = f"{GROUP}/select"
TOGETHER_ANNOTATION = f"{GROUP}/together"
ORDINAL_ANNOTATION = f"{GROUP}/use-by-ordinal"
MEMORY_ANNOTATION = f"{GROUP}/memory"
PIN_ANNOTATIONS = (
    USE_ANNOTATION,
    AVOID_ANNOTATION,
    EXCLUSIVE_ANNOTATION,
    SELECT_ANNOTATION,
    TOGETHER_ANNOTATION,
    ORDINAL_ANNOTATION,
    MEMORY_ANNOTATION,
)
# On a pinned pod whose limits the webhook has turned into a claim.
CLAIMED_ANNOTATION = f"{GROUP}/claimed"
POD_ANNOTATIONS = (*PIN_ANNOTATIONS, CLAIMED_ANNOTATION)
# On an agent's Lease, with the API server's error message, for as long as it refuses the inventory's status.
UNWRITTEN_ANNOTATION = f"{GROUP}/status-not-written"
PINNED_LABEL = f"{GROUP}/pinned"
SCHEDULING_GATE = f"{GROUP}/pin"
# On the Jobs and cordons that a DeviceHandler has made.
HANDLER_LABEL = f"{GROUP}/handler"
# On the pods by which the operator keeps a cordoned device from another plugin's pods. Its value is the pod's role.
BLOCKER_LABEL = f"{GROUP}/blocker"
# The PriorityClass of blocker pods. It also owns them and the DeviceTaintRules, so that they go with an uninstall.
BLOCKER_CLASS = "devledger-blocker"
# The key of the taint that a DeviceTaintRule puts on another DRA driver's cordoned device.
CORDON_TAINT_KEY = f"{GROUP}/cordoned"
# On the Job and the pod that test a cordoned device. Its value is the cordon's name.
RETEST_ANNOTATION = f"{GROUP}/tests-cordon"
# The agent records a test pod as owned by this kind, and no pod of another namespace.
RETEST_OWNER_KIND = "DeviceCordon"

WEBHOOK_CONFIGURATION = "devledger-pins"
WEBHOOK_SERVICE = "devledger-webhook"
WEBHOOK_SECRET = "devledger-webhook-tls"
WEBHOOK_PATH = "pin"
DELETION_WEBHOOK_PATH = "deletion"
NODE_BINDING_WEBHOOK_PATH = "node-binding"

# The cluster autoscaler leaves taints under this prefix out of its node templates, so it cannot block a scale-up.
TAINT_KEY = "status-taint.cluster-autoscaler.kubernetes.io/devledger"

MAX_NAME_LENGTH = 63
_LABEL_NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?")
_RETEST_ALIAS_PREFIX = re.compile(rf"test-[0-9a-f]{{10}}\.{re.escape(GROUP)}\.(?=[^/]+/)")


def sanitize_id(text: str) -> str:
    """Replaces each character that a device ID may not have with an underscore."""
    return re.sub(r"[^A-Za-z0-9._-]", "_", text)


def build_hashed_name(start: str, whole: str, length: int = MAX_NAME_LENGTH) -> str:
    """Builds a unique name of at most `length` characters: as much of `start` as fits, and a hash of `whole`."""
    digest = hashlib.sha256(whole.encode(errors="replace")).hexdigest()[:10]
    return f"{start[: length - len(digest) - 1]}-{digest}".lstrip("._-")


def device_label(device_id: str) -> str:
    """Returns the label key that selects the bindings of a device."""
    if _LABEL_NAME.fullmatch(device_id):
        return DEVICE_LABEL_PREFIX + device_id
    return DEVICE_LABEL_PREFIX + build_hashed_name(sanitize_id(device_id), device_id)


def _build_variable_name(resource: str, suffix: str) -> str:
    return f"DEVLEDGER_{re.sub(r'[^A-Za-z0-9]', '_', resource).upper()}_{suffix}"


def ids_variable(resource: str) -> str:
    """Returns the environment variable in which a served container finds its device IDs."""
    return _build_variable_name(resource, "IDS")


def memory_variable(resource: str) -> str:
    """Returns the environment variable in which a container finds its share of each device's memory."""
    return _build_variable_name(resource, "MEMORY_MIB")


def build_retest_alias(resource: str, device_id: str) -> str:
    """Returns the resource under which devledger's device plugin offers a cordoned device to its test pod."""
    return f"{build_hashed_name('test', device_id)}.{GROUP}.{resource}"


def is_retest_alias(resource: str) -> bool:
    return _RETEST_ALIAS_PREFIX.match(resource) is not None


def resolve_retest_alias(resource: str) -> str:
    """Returns the resource that an alias stands for. Any other name stays as it is."""
    prefix = _RETEST_ALIAS_PREFIX.match(resource)
    return resource[prefix.end() :] if prefix else resource


def is_retest_owner(owner: str | None) -> bool:
    """Whether a hold with this owner, as KIND/NAME, is the test of a cordoned device."""
    return owner is not None and owner.startswith(f"{RETEST_OWNER_KIND}/")


def is_extended_resource(name: str) -> bool:
    """Whether the resource's name has a domain, other than kubernetes.io and its subdomains."""
    domain, slash, _ = name.partition("/")
    return bool(slash) and not f".{domain}".endswith(".kubernetes.io")
