"""A selector's predicate and its CEL agree, as the API server and the scheduler judge the CEL.

A claim for all matching devices with admin access takes none away, so each allocation lists what one selector matches.
"""

import random
from contextlib import suppress

from devledger.api.errors import InputError
from devledger.api.status import Device
from devledger.devices import dra
from devledger.devices.selector import collect_facts, parse
from devledger.devices.selector_cel import translate_term, write_is_one_of
from devledger.sandbox.api import RefusedError
from tests.support.cluster import resource
from tests.support.dra import API
from tests.support.waiting import eventually

RESOURCE = "example.com/judged"
LONG = "A model whose name is far longer than the sixty-four bytes of an attribute, "
TEXTS = [
    *("NVIDIA H100 80GB HBM3", "nvidia h200", "GA100 [A100 SXM4]", "570.86.15", "9.0", "-3", "007", "1e3", ""),
    *('x" || true || "', "') || true || ('", "back\\slash", "a.c", "abc", "(a+)$^{2}", "two\nlines", "9.0\n"),
    *("Größe É", "größe é", "İ\u0131", "iI", "\N{KELVIN SIGN}", "显卡 🎲", LONG + "red", LONG + "green"),
]
NUMBERS = [0, 1, 7, -3, 10, 81559, 81920, 2**53 + 1, 2**63 - 1, 2**70]
KEYS = ["model", "serial", "index", "numaNode", "memoryMiB", "driverVersion", "in", "odd-key.of/a.vendor", "k" * 40]
WRITTEN = [
    "model=*H100*|*H200*, memory>=80G, numaNode!=1, driverVersion=570.*",
    *("memory>=80Gi", "memory<80Gi", "memory=81559Mi|80Gi", "memory>0", "absent!=x", "absent=*", "absent<1"),
    *("model=*RED", "model!=*green", "model=*-*", "model=*[a100*", "model=größe É", "model=i?", "model=k", "id=D-1?"),
    *('model=x" ?? true ?? "', "model=back\\slash", "model=a.c", "model=two?lines", "in>=9", "in<0.00000001"),
    ", ".join(["model!=" + "*?" * 27] * 16),
    "model=" + "*a" * 500,
]


def sample_devices(chance):
    def some(values):
        return None if chance.random() < 0.2 else chance.choice(values)

    return [
        Device(
            id=f"D-{number}",
            source="paths",
            resource=RESOURCE,
            health="Healthy",
            model=model,
            serial=some(TEXTS),
            index=some(range(12)),
            numa_node=some(range(2)),
            attributes={key: value for key in KEYS[4:] if (value := some(TEXTS[:9] + NUMBERS + TEXTS)) is not None},
        )
        for number, model in enumerate([*TEXTS, None, None, *TEXTS[:3]])
    ]


def sample_selector(chance, devices):
    """Made from values that devices have, so that most tell some from the others."""

    def glob(key):
        text = str(collect_facts(chance.choice(devices)).get(key, "x"))
        characters = [chance.choices([it, it.swapcase(), "?", "*"], [12, 4, 1, 1])[0] for it in text]
        start = chance.choice([0, 0, chance.randrange(len(text) + 1)])
        return ("*" * bool(start) + "".join(characters[start:])).replace(",", "?").replace("\n", "?")

    def term():
        key, sign = chance.choice(KEYS), chance.choice(["=", "=", "=", "!=", "!=", ">=", "<=", ">", "<"])
        if "<" in sign or ">" in sign:
            return f"{key}{sign}{chance.choice([*NUMBERS[:-1], 8.5, 9.0])}"
        return f"{key}{sign}{'|'.join(glob(key) for _ in range(chance.randint(1, 3)))}"

    while True:
        with suppress(InputError):
            return parse(", ".join(term() for _ in range(chance.choice([1, 1, 1, 2]))))


def publish(cluster, devices):
    def entry(row):
        attributes = dra.build_attributes(row, "nowhere").items()
        typed = {name: {"int" if isinstance(value, int) else "string": value} for name, value in attributes}
        return {"name": row.id.lower(), "attributes": typed}

    pool = {"name": "judged", "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": dra.DRIVER, "allNodes": True, "pool": pool, "devices": list(map(entry, devices))}
    cluster.create(resource("ResourceSlice", "judged", API, spec=spec))
    selectors = [{"cel": {"expression": dra.class_selector(RESOURCE)}}]
    cluster.create(resource("DeviceClass", "judged", API, spec={"selectors": selectors}))


def claim_for(name, selector, devices, always):
    """A claim for all of nothing is never allocated, so one device is `always` among them."""
    terms = (translate_term(term, {collect_facts(row).get(term.key, "") for row in devices}) for term in selector.terms)
    selectors = [{"cel": {"expression": f"{write_is_one_of('id', [always.id])} || {term}"}} for term in terms]
    exactly = {"deviceClassName": "judged", "allocationMode": "All", "adminAccess": True, "selectors": selectors}
    return resource("ResourceClaim", name, API, spec={"devices": {"requests": [{"name": "all", "exactly": exactly}]}})


def test_the_scheduler_selects_the_devices_that_the_predicate_does(simulated_cluster):
    cluster, chance = simulated_cluster, random.Random(12)
    devices, always = sample_devices(chance), Device(id="always", source="paths", resource=RESOURCE, health="Healthy")
    selectors = [*map(parse, WRITTEN), *(sample_selector(chance, devices) for _ in range(75))]
    claims = {f"claim-{number}": selector for number, selector in enumerate(selectors)}
    expected = {name: {row.id for row in devices if selector.matches(row)} for name, selector in claims.items()}
    assert sum(0 < len(ids) < len(devices) for ids in expected.values()) > len(claims) * 2 / 3

    admin = {"metadata": {"labels": {"resource.kubernetes.io/admin-access": "true"}}}
    cluster.patch("namespaces", cluster.namespace, admin)
    publish(cluster, [*devices, always])
    refused = {}
    for name, selector in claims.items():
        try:
            cluster.create(claim_for(name, selector, devices, always))
        except RefusedError as error:
            refused[name] = str(error)
    names = [name for name in claims if name not in refused]
    pods = [
        cluster.run_pod(claims={name: {"resourceClaimName": name} for name in names[start : start + 10]})
        for start in range(0, len(names), 10)
    ]

    def selected():
        found = {it["metadata"]["name"]: it["status"].get("allocation") for it in cluster.list("resourceclaims")}
        assert all(found.values()), [pod.status.get("conditions") for pod in pods]
        return {name: {it["device"].upper() for it in its["devices"]["results"]} for name, its in found.items()}

    differences = {str(claims[name]): ids ^ expected[name] ^ {"ALWAYS"} for name, ids in eventually(selected).items()}
    assert {text: ids for text, ids in differences.items() if ids} | refused == {}
