import grpc
import pytest

from devledger.kubelet import channel
from devledger.kubelet.dra_plugin import DraPlugin
from devledger.kubelet.proto import dra_pb2 as proto


@pytest.mark.parametrize("service", ["v1.DRAResourceHealth", "v1alpha1.DRAResourceHealth"])
async def test_each_version_of_the_health_service_is_advertised_and_reports_changes(tmp_path, service):
    (tmp_path / "plugins_registry").mkdir()
    plugin = DraPlugin(tmp_path, "node-1", backend=None)
    plugin.report_health({"card": True})
    with channel.address(plugin.socket) as address:
        async with plugin.listening(), grpc.aio.insecure_channel(address) as kubelet:
            info = await kubelet.unary_unary("/pluginregistration.Registration/GetInfo")(b"")
            assert {"v1.DRAPlugin", service} <= set(proto.PluginInfo.FromString(info).supported_versions)

            stream = kubelet.unary_stream(f"/{service}/NodeWatchResources")(b"")
            [first] = proto.HealthReport.FromString(await stream.read()).devices
            plugin.report_health({"card": False})
            [second] = proto.HealthReport.FromString(await stream.read()).devices

    assert (first.device.pool, first.device.name) == ("node-1", "card")
    assert (first.health, second.health) == (proto.HEALTHY, proto.UNHEALTHY)
