import asyncio
import contextlib

import grpc
import pytest

from devledger.kubelet import channel
from devledger.kubelet.channel import KubeletError
from devledger.kubelet.plugin import Grant, Listing, Plugin, RefusalError
from devledger.kubelet.proto import deviceplugin_pb2 as proto
from tests.unit.kubelet.servers import serving

CARD = "example.com/card"
LONGEST = f"{'.'.join(['a' * 60] * 4)}/{'b' * 63}"


class Backend:
    async def prefer(self, resource, available, required, size):
        return [*required, available[size]]

    def prepare(self, resource, ids):
        if "gone" in ids:
            raise RefusalError("no longer offered")
        return Grant({"IDS": ",".join(ids)}, [("/dev/sim0", "/dev/card", "rw")], [("/dev/snd", "/snd", True)])

    async def check(self, resource, ids):
        if "wrong" in ids:
            raise RefusalError("not this one")


class Kubelet:
    def __init__(self, directory):
        self.directory = directory
        self.registrations = asyncio.Queue()

    def running(self):
        async def register(request, context):
            self.registrations.put_nowait(proto.RegisterRequest.FromString(request))
            return b""

        return serving(self.directory / "kubelet.sock", "v1beta1.Registration", Register=register)

    async def registered(self):
        request = await asyncio.wait_for(self.registrations.get(), 20)
        self.socket = self.directory / request.endpoint
        return request

    async def call(self, method, request, reply):
        return await channel.call(self.socket, f"/v1beta1.DevicePlugin/{method}", request, reply)

    @contextlib.asynccontextmanager
    async def watching(self):
        with channel.address(self.socket) as address:
            async with grpc.aio.insecure_channel(address, [("grpc.default_authority", "localhost")]) as connection:
                stream = connection.unary_stream("/v1beta1.DevicePlugin/ListAndWatch")(b"", timeout=20)

                async def read():
                    devices = proto.ListAndWatchResponse.FromString(await stream.read()).devices
                    return [(each.id, each.health, [node.id for node in each.topology.nodes]) for each in devices]

                yield read


@contextlib.asynccontextmanager
async def plugin_for(directory, resource=CARD):
    plugin = Plugin(resource, directory, Backend())
    task = asyncio.create_task(plugin.run())
    try:
        yield plugin
    finally:
        plugin.retire()
        await asyncio.wait_for(task, 20)


@pytest.fixture
async def kubelet(tmp_path):
    kubelet = Kubelet(tmp_path)
    async with kubelet.running(), plugin_for(tmp_path) as kubelet.plugin:
        await kubelet.registered()
        yield kubelet


@pytest.mark.parametrize(("resource", "below"), [(CARD, "."), (LONGEST, "."), (LONGEST, "d" * 120)], ids=len)
async def test_a_resource_is_served_however_long_its_name_and_directory(tmp_path, resource, below):
    kubelet = Kubelet(tmp_path / below)
    async with kubelet.running(), plugin_for(kubelet.directory, resource):
        request = await kubelet.registered()
        options = await kubelet.call("GetDevicePluginOptions", proto.Empty(), proto.DevicePluginOptions)
    assert (request.version, request.resource_name, request.options) == ("v1beta1", resource, options)
    assert (options.pre_start_required, options.get_preferred_allocation_available) == (True, True)
    assert len(f"/var/lib/kubelet/device-plugins/{request.endpoint}") < 108
    assert not kubelet.socket.exists()


async def test_the_kubelet_hears_each_new_list_and_an_empty_one_at_the_end(kubelet):
    kubelet.plugin.offer([Listing(("A::0", "A::1"), True, 0)])
    async with kubelet.watching() as read:
        assert await read() == [("A::0", "Healthy", [0]), ("A::1", "Healthy", [0])]
        kubelet.plugin.offer([Listing(("A::0",), False, None)])
        assert await read() == [("A::0", "Unhealthy", [])]
        kubelet.plugin.retire()
        assert await read() == []


async def test_an_allocation_carries_variables_devices_and_mounts(kubelet):
    request = proto.AllocateRequest(container_requests=[{"ids": ["A", "B"]}])
    assert list((await kubelet.call("Allocate", request, proto.AllocateResponse)).container_responses) == [
        proto.ContainerAllocateResponse(
            envs={"IDS": "A,B"},
            devices=[{"host_path": "/dev/sim0", "container_path": "/dev/card", "permissions": "rw"}],
            mounts=[{"host_path": "/dev/snd", "container_path": "/snd", "read_only": True}],
        )
    ]


async def test_a_refusal_reaches_the_kubelet_in_its_own_words(kubelet):
    await kubelet.call("PreStartContainer", proto.PreStartContainerRequest(ids=["A"]), proto.Empty)
    with pytest.raises(KubeletError, match="not this one"):
        await kubelet.call("PreStartContainer", proto.PreStartContainerRequest(ids=["wrong"]), proto.Empty)
    with pytest.raises(KubeletError, match="no longer offered"):
        await kubelet.call("Allocate", proto.AllocateRequest(container_requests=[{"ids": ["gone"]}]), proto.Empty)


async def test_a_failure_to_choose_is_no_preference_and_never_fails_the_pod(kubelet):
    asked = [{"available_ids": ["A", "B"], "must_include_ids": ["C"], "size": size} for size in (1, 9)]
    request = proto.PreferredAllocationRequest(container_requests=asked)
    reply = await kubelet.call("GetPreferredAllocation", request, proto.PreferredAllocationResponse)
    assert [list(each.ids) for each in reply.container_responses] == [["C", "B"], []]


async def test_the_plugin_registers_again_after_the_kubelet_has_made_its_sockets_anew(tmp_path):
    kubelet = Kubelet(tmp_path)
    async with plugin_for(tmp_path) as plugin:
        plugin.offer([Listing(("A",), True, None)])
        for _ in range(2):
            async with kubelet.running():
                plugin.recheck_sockets()
                await kubelet.registered()
                async with kubelet.watching() as read:
                    assert await read() == [("A", "Healthy", [])]
            kubelet.socket.unlink()
