import pytest
from hypothesis import given
from hypothesis import strategies as st

from devledger.devices.survey import Survey
from devledger.ledger.inquiry import Inquiry
from devledger.ledger.observations import Answers, Questions
from devledger.ledger.offers import Offer, Offers, build_listings, update_offers
from devledger.ledger.plugin_ids.resolve import Resolver
from tests.unit.ledger.builders import CARD, SPECS, found, hold, resource


def settled(before, spec, held, unplugged=(), holds=None):
    earlier = tuple(offer.resource for offer in before.current)
    answers = Answers(Questions(earlier=earlier), earlier=tuple(found(each, unplugged) for each in earlier))
    survey = Survey(tuple(found(spec, unplugged)), (spec,))
    return update_offers(before, survey, holds or {}, frozenset(held), Resolver(survey.devices, Inquiry(answers)), 0)


def free(offers, held):
    """What the kubelet may hand out, and the hardware behind each."""
    listed = build_listings(offers, closed=(), exclusive=()).items()
    keys = [(name, each) for name, its in listed for listing in its if listing.healthy for each in listing.ids]
    return {key: offers.by_id[key].device.hardware for key in keys if key not in held}


STEPS = st.tuples(SPECS, st.sets(st.integers(0, 2), max_size=1), st.lists(st.integers(0, 8), max_size=3), st.booleans())


@given(st.lists(STEPS, min_size=2, max_size=8))
def test_whatever_the_edits_a_held_device_is_never_offered_under_a_second_id_or_beyond_its_count(steps):
    offers, held, given_under = Offers(), {}, {}
    for spec, unplugged, picks, release in steps:
        if release and held:
            del held[min(held)]
        offers = settled(offers, spec, held, unplugged)
        keys = [(offer.resource.name, each) for offer in offers.current for each in offer.ids]
        assert len(keys) == len(set(keys))
        for hardware in set(held.values()):
            [offer] = [each for each in offers.current if each.device.hardware == hardware]
            assert (offer.resource.name, offer.ids) == given_under[hardware]
            holders, spare = list(held.values()).count(hardware), list(free(offers, held).values()).count(hardware)
            assert spare <= max(0, min(len(offer.ids), spec.groups[0].count) - holders)
        for pick in picks:
            if available := sorted(free(offers, held).items()):
                key, hardware = available[pick % len(available)]
                held[key] = hardware
                [offer] = [each for each in offers.current if each.device.hardware == hardware]
                given_under[hardware] = offer.resource.name, offer.ids
    assert settled(offers, spec, {}).current == [Offer.for_device(spec, device) for device in found(spec)]


def test_a_lower_count_withdraws_free_replicas_before_held_ones():
    held = {(CARD, "SIM-0::3")}
    offers = settled(settled(Offers(), resource(count=4, numbers=[0]), ()), resource(count=2, numbers=[0]), held)
    assert [each.ids for each in build_listings(offers, closed=(), exclusive=())[CARD]] == [("SIM-0::3", "SIM-0::0")]
    assert offers.current[0].device.row.withheld


def test_a_held_devices_id_does_not_pass_to_another_device():
    held = {(CARD, "main")}
    before = settled(Offers(), resource(template="main", numbers=[0]), ())
    after = settled(before, resource(template="main", numbers=[1]), held)
    assert [offer.device.hardware for offer in after.current] == ["/dev/sim0"]


def test_a_card_held_under_another_plugins_id_is_withheld():
    offers = settled(
        Offers(), resource(), (), holds={(CARD, "theirs"): hold(ids=["theirs"], device_paths=("/dev/sim1",))}
    )
    assert sorted(each for _, each in free(offers, ())) == ["SIM-0", "SIM-2"]


@pytest.mark.parametrize(("seconds", "ids"), [(1, ("SIM-0",)), (60, ("card0",))], ids=["at once", "much later"])
def test_an_id_that_the_kubelet_hands_out_just_after_it_gave_way_comes_back(seconds, ids):
    edited = resource(template="card{number}", numbers=[0])
    renamed = settled(settled(Offers(), resource(numbers=[0]), ()), edited, ())
    answers = Answers(Questions(earlier=(resource(numbers=[0]),)), earlier=(found(resource(numbers=[0])),))
    resolver = Resolver(renamed.survey.devices, Inquiry(answers))
    offers = update_offers(renamed, renamed.survey, {}, frozenset({(CARD, "SIM-0")}), resolver, seconds)
    assert [offer.ids for offer in offers.current] == [ids]
