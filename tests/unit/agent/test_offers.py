from hypothesis import given
from hypothesis import strategies as st

from devledger.agent.offers import Offer, listing, settle, wanted_offers, withhold_taken
from devledger.api.spec import ResourceSpec
from devledger.api.status import Device
from devledger.discovery.device import Attachment, Found

CARD = "example.com/card"


def resource(name=CARD, template="SIM-{number}", count=1, numbers=(0, 1, 2), hashes=False):
    group = {"id": template, "count": count}
    groups = [{"paths": [{"path": f"/dev/sim{number}"}], **group} for number in numbers]
    return ResourceSpec(name=name, groups=groups, kubelet_ids="GenericDevicePlugin" if hashes else "Readable")


def found(spec, unplugged=()):
    def one(group):
        path = group.paths[0].path
        replicas = group.count if group.count > 1 else None
        row = Device(id=group.id.format(number=path[-1]), source="paths", resource=spec.name, health="Healthy")
        files = [Attachment(host_path=path, container_path=path)]
        return Found(row=row.replace(replicas=replicas, paths=[path]), hardware=path, attachments=files, hashed=path)

    return [device for device in map(one, spec.groups) if int(device.hardware[-1]) not in unplugged]


def settled(previous, spec, held, unplugged=()):
    return settle(previous, wanted_offers([spec], found(spec, unplugged)), held, lambda each: found(each, unplugged))


def free(offers, held):
    """What the kubelet may hand out, and the hardware behind each."""
    listings = ((offer, listing(offer, held, ignored=False, exclusive=False)) for offer in offers)
    keys = {(one.resource.name, each): one.device.hardware for one, it in listings if it.healthy for each in it.ids}
    return {key: hardware for key, hardware in keys.items() if key not in held}


SPECS = st.builds(
    resource,
    name=st.sampled_from([CARD, "example.com/other"]),
    template=st.sampled_from(["SIM-{number}", "card{number}"]),
    count=st.integers(1, 3),
    numbers=st.sets(st.integers(0, 2), min_size=1).map(sorted),
    hashes=st.booleans(),
)
STEPS = st.tuples(SPECS, st.sets(st.integers(0, 2), max_size=1), st.lists(st.integers(0, 8), max_size=3), st.booleans())


@given(st.lists(STEPS, min_size=2, max_size=8))
def test_whatever_the_edits_a_held_device_is_never_offered_under_a_second_id_or_beyond_its_count(steps):
    offers, held, given_under = [], {}, {}
    for spec, unplugged, picks, release in steps:
        if release and held:
            del held[min(held)]
        offers = settled(offers, spec, held, unplugged)
        keys = [(offer.resource.name, each) for offer in offers for each in offer.ids]
        assert len(keys) == len(set(keys))
        for hardware in set(held.values()):
            [offer] = [each for each in offers if each.device.hardware == hardware]
            assert (offer.resource.name, offer.ids) == given_under[hardware]
            holders, spare = list(held.values()).count(hardware), list(free(offers, held).values()).count(hardware)
            assert spare <= max(0, min(len(offer.ids), spec.groups[0].count) - holders)
        for pick in picks:
            if available := sorted(free(offers, held).items()):
                key, hardware = available[pick % len(available)]
                held[key] = hardware
                [offer] = [each for each in offers if each.device.hardware == hardware]
                given_under[hardware] = offer.resource.name, offer.ids
    assert settled(offers, spec, {}) == wanted_offers([spec], found(spec))


def test_a_lower_count_withdraws_free_replicas_before_held_ones():
    held = {(CARD, "SIM-0::3")}
    [offer] = settled(settled([], resource(count=4, numbers=[0]), ()), resource(count=2, numbers=[0]), held)
    assert list(listing(offer, held, ignored=False, exclusive=False).ids) == ["SIM-0::3", "SIM-0::0"]
    assert offer.device.row.withheld


def test_a_held_devices_id_does_not_pass_to_another_device():
    held = {(CARD, "main")}
    before = settled([], resource(template="main", numbers=[0]), ())
    after = settled(before, resource(template="main", numbers=[1]), held)
    assert [offer.device.hardware for offer in after] == ["/dev/sim0"]


def test_a_card_held_under_another_plugins_id_is_withheld():
    spec = resource()
    offers = withhold_taken([Offer.of(spec, each) for each in found(spec)], {(CARD, "/dev/sim1")})
    assert sorted(each for _, each in free(offers, ())) == ["SIM-0", "SIM-2"]
