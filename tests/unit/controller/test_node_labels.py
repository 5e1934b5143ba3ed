import re

import pytest

from devledger.api.names import MODEL_LABEL_PREFIX
from devledger.api.status import AgentStatus
from devledger.controller.inventories.node_labels import build_label_patch, build_model_label

H100 = f"{MODEL_LABEL_PREFIX}NVIDIA-H100"
STICK = {"source": "usb", "model": "Stick", "type": "usb"}


def row(name, **fields):
    return {"id": name, "source": "nvml", "type": "gpu", "model": "NVIDIA H100", "health": "Healthy"} | fields


def patch(devices, labels, **fields):
    status = {"fingerprint": "f", "nodeLabels": True, "devices": devices} | fields
    return build_label_patch(AgentStatus.model_validate(status), labels)


@pytest.mark.parametrize(
    ("devices", "expected"),
    [
        ([row("a"), row("b", health="Unhealthy"), row("c", stale=True)], {H100: "3"}),
        ([row("a"), row("b", ignored=True), row("c", missingSince="2026-01-01T00:00:00Z")], {H100: "2"}),
        ([row("a"), row("m", type="mig", parent="a"), row("x", model=None)], {H100: "1"}),
        ([row("a", resource="x.io/a"), row("a", resource="x.io/b")], {H100: "1"}),
        ([row("0", resource=name, **STICK) for name in ("x.io/a", "x.io/b")], {f"{MODEL_LABEL_PREFIX}Stick": "2"}),
        (
            [
                row("0", resource="x.io/a", sameAs=["x.io/b=1"], **STICK),
                row("1", resource="x.io/b", sameAs=["x.io/a=0"], **STICK),
            ],
            {f"{MODEL_LABEL_PREFIX}Stick": "1"},
        ),
        ([row("g-p0", source="kubelet", type=None, parent="g", attributes={"computePartition": "CPX"})], {}),
    ],
)
def test_each_installed_device_counts_once(devices, expected):
    assert patch(devices, {}) == expected


def test_labels_go_with_their_device_or_the_setting_and_others_stay():
    labels = {H100: "1", f"{MODEL_LABEL_PREFIX}T4": "2", "zone": "a"}
    assert patch([row("a")], labels) == {f"{MODEL_LABEL_PREFIX}T4": None}
    assert patch([], labels, detected=[row("a", source="drm", model="T4")]) == {
        H100: None,
        f"{MODEL_LABEL_PREFIX}T4": "1",
    }
    assert patch([row("a")], labels, nodeLabels=False) == {H100: None, f"{MODEL_LABEL_PREFIX}T4": None}
    assert patch([], labels, fingerprint=None) == {}


@pytest.mark.parametrize("model", ["Alder Lake-P GT2 [Iris Xe Graphics]", "1002:687f", "串口", "x" * 64, "-_."])
def test_any_model_gives_a_valid_label(model):
    assert re.fullmatch(
        r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?", build_model_label(model).removeprefix(MODEL_LABEL_PREFIX)
    )
