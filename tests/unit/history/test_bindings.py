from devledger.api import names
from devledger.api.kinds import DeviceBinding
from devledger.controller.bindings.plan import build_binding
from devledger.history.bindings import assignments_of
from tests.unit.history.builders import held


def test_only_the_labels_of_devledgers_own_domain_are_left_out_of_a_bindings_hold():
    copied = {"team": "a", f"my{names.GROUP}/team": "b", f"not-{names.GROUP}/team": "c", names.GROUP: "d"}
    own = {names.device_label("A"): "", names.PINNED_LABEL: "true"}
    binding = DeviceBinding(
        metadata={"name": "train", "namespace": "team-a", "labels": own | copied},
        spec={"podName": "train", "podUID": "uid-train"},
        status=build_binding("node-1", [held("A")]).status,
    )
    (assignment,) = assignments_of(binding)
    assert assignment.labels == copied
