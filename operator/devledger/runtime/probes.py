"""The HTTP port of a process: /healthz, /readyz and /metrics."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from devledger.api.errors import InputError
from devledger.runtime.settings import split_address

Check = Callable[[], str | None]
"""Says what is wrong, or nothing."""


@dataclass(frozen=True)
class Probes:
    dead: Check
    unready: Check
    metrics: Callable[[], Iterable[Metric]]

    def collect(self) -> Iterable[Metric]:
        yield gauge("devledger_tasks", "The process's asyncio tasks.", "", {(): len(asyncio.all_tasks())})
        yield from self.metrics()


def gauge(name: str, text: str, labels: str, values: Mapping[tuple[str, ...], float]) -> Metric:
    family = GaugeMetricFamily(name, text, labels=labels.split())
    for key, value in values.items():
        family.add_metric(key, value)
    return family


def counter(name: str, text: str, labels: str, values: Mapping[tuple[str, ...], float]) -> Metric:
    family = CounterMetricFamily(name, text, labels=labels.split())
    for key, value in values.items():
        family.add_metric(key, value)
    return family


def api_requests(requests: Mapping[tuple[str, str, int], int]) -> Metric:
    return counter(
        "devledger_api_requests_total",
        "Requests to the API server. Code 0 means that it was not reached.",
        "verb resource code",
        {(verb, resource, str(code)): count for (verb, resource, code), count in requests.items()},
    )


async def serve(address: str, probes: Probes) -> None:
    """Runs until it is cancelled."""
    if not address:
        return
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(probes)
    checks = {"/healthz": probes.dead, "/readyz": probes.unready}

    async def answer(request: web.BaseRequest) -> web.Response:
        if request.path == "/metrics":
            return web.Response(body=generate_latest(registry), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})
        if request.path not in checks:
            return web.Response(status=404, text="try /healthz, /readyz or /metrics\n")
        wrong = checks[request.path]()
        return web.Response(status=503 if wrong else 200, text=f"{wrong or 'ok'}\n")

    runner = web.ServerRunner(web.Server(answer, access_log=None), shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, *split_address(address)).start()
        await asyncio.Future()
    except OSError as error:
        raise InputError(f"--listen {address}: {error.strerror}") from None
    finally:
        await runner.cleanup()
