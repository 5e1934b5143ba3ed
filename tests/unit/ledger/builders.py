from datetime import UTC, datetime, timedelta

from hypothesis import strategies as st

from devledger.api.core import Pod
from devledger.api.spec import ResourceSpec
from devledger.api.status import Device
from devledger.devices.device import Attachment, HostDevice
from devledger.kubelet.allocation import Allocation
from devledger.ledger import holds

CARD = "example.com/card"
START = datetime(2026, 1, 1, tzinfo=UTC)


def at(seconds):
    return START + timedelta(seconds=seconds)


def pod(name="job", metadata=None, **status):
    return Pod.model_validate({"metadata": {"name": name, "uid": name, **(metadata or {})}, "status": status})


def allocation(name="job", ids=("A",), **fields):
    return Allocation(name, "main", CARD, tuple(ids), **fields)


def hold(name="job", order=1, ids=("A",), **fields):
    return holds.begin(allocation(name, ids, **fields), pod(name), order, START, estimated=False)


def ended(hold, seconds):
    return holds.end(hold, None, at(seconds), watch_caught_up=True)


def resource(name=CARD, template="SIM-{number}", count=1, numbers=(0, 1, 2), hashes=False, via="DevicePlugin"):
    group = {"id": template, "count": count}
    groups = [{"paths": [{"path": f"/dev/sim{number}"}], **group} for number in numbers]
    return ResourceSpec(name=name, groups=groups, kubelet_ids="GenericDevicePlugin" if hashes else "Readable", via=via)


def found(spec, unplugged=()):
    def one(group):
        path = group.paths[0].path
        replicas = group.count if group.count > 1 else None
        row = Device(id=group.id.format(number=path[-1]), source="paths", resource=spec.name, health="Healthy")
        files = (Attachment(host_path=path, container_path=path),)
        return HostDevice(
            row=row.replace(replicas=replicas, paths=[path]), hardware=path, attachments=files, hashed=path
        )

    return [device for device in map(one, spec.groups) if int(device.hardware[-1]) not in unplugged]


SPECS = st.builds(
    resource,
    name=st.sampled_from([CARD, "example.com/other"]),
    template=st.sampled_from(["SIM-{number}", "card{number}"]),
    count=st.integers(1, 3),
    numbers=st.sets(st.integers(0, 2), min_size=1).map(sorted),
    hashes=st.booleans(),
)
EITHER_WAY = st.builds(lambda spec, via: spec.replace(via=via), SPECS, st.sampled_from(["DevicePlugin", "DRA"]))
