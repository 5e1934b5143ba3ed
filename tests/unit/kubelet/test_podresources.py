import grpc
import pytest

from devledger.kubelet.allocation import Allocation
from devledger.kubelet.channel import KubeletError, TooLargeError
from devledger.kubelet.podresources import PodResources
from devledger.kubelet.proto import podresources_pb2 as proto
from tests.unit.kubelet.servers import serving

SERVICE = "v1.PodResourcesLister"
GPU = "nvidia.com/gpu"


def answering(message):
    async def method(request, context):
        return message.SerializeToString()

    return method


def devices(ids, *numa_nodes):
    return {"resource_name": GPU, "ids": ids, "topology": {"nodes": [{"id": node} for node in numa_nodes]}}


def pod(name, *held):
    return {"name": name, "namespace": "default", "containers": [{"name": "main", "devices": held}, {"name": "idle"}]}


@pytest.fixture
def client(tmp_path):
    return PodResources(tmp_path)


async def test_a_list_of_6_mib_is_read(client):
    ids = [f"{number:063}" for number in range(1000)]
    reply = proto.ListResponse(pods=[pod(f"pod-{number}", devices(ids)) for number in range(100)])
    assert reply.ByteSize() > 6 * 2**20
    async with serving(client.socket, SERVICE, List=answering(reply)):
        listed = await client.list_pods()
    assert len(listed) == 100
    assert listed[-1].ids == {("main", GPU): set(ids)}


async def test_a_device_that_is_repeated_for_each_numa_node_counts_once(client):
    async def get(request, context):
        name = proto.GetRequest.FromString(request).pod_name
        return proto.GetResponse(pod=pod(name, devices(["B"], 0), devices(["B", "A"], 1))).SerializeToString()

    async with serving(client.socket, SERVICE, Get=get):
        listed = await client.get("default", "llm")
    assert (listed.name, listed.allocations("uid")) == ("llm", [Allocation("uid", "main", GPU, ("A", "B"))])


async def test_offered_devices_have_a_numa_node_only_where_it_is_known(client):
    reply = proto.AllocatableResponse(devices=[devices(["A"], 0), devices(["B"], -1), devices(["C"])])
    async with serving(client.socket, SERVICE, GetAllocatableResources=answering(reply)):
        assert await client.get_allocatable() == {GPU: {"A": 0, "B": None, "C": None}}


async def test_the_kubelets_refusal_is_passed_on(client):
    async def get(request, context):
        await context.abort(grpc.StatusCode.UNKNOWN, "PodResources API Get method disabled")

    async with serving(client.socket, SERVICE, Get=get):
        with pytest.raises(KubeletError, match="Get method disabled"):
            await client.get("default", "llm")


async def test_a_kubelet_that_was_away_is_reached_at_the_next_call(client):
    for _ in range(2):
        with pytest.raises(KubeletError, match=r"pod-resources/kubelet\.sock: "):
            await client.list_pods()
        async with serving(client.socket, SERVICE, List=answering(proto.ListResponse(pods=[pod("llm")]))):
            assert [each.name for each in await client.list_pods()] == ["llm"]


async def test_an_answer_past_the_callers_limit_is_not_read(client):
    reply = proto.AllocatableResponse(devices=[devices([f"{number:063}"]) for number in range(100)])
    async with serving(client.socket, SERVICE, GetAllocatableResources=answering(reply)):
        with pytest.raises(TooLargeError):
            await client.get_allocatable(most_bytes=1000)
