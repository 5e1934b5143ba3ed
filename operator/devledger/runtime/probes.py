"""Serves /healthz, /readyz and /metrics, and has helpers that build Prometheus metrics."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from devledger.api.errors import InputError
from devledger.runtime.settings import split_address

Check = Callable[[], str | None]
"""Returns what is wrong, or None if all is well."""


@dataclass(frozen=True)
class Probes:
    """What a process answers on its HTTP port. This is also a Prometheus collector."""

    dead: Check
    """The liveness check, behind /healthz."""
    unready: Check
    """The readiness check, behind /readyz."""
    metrics: Callable[[], Iterable[Metric]]

    def collect(self) -> Iterable[Metric]:
        yield gauge("devledger_tasks", "The process's asyncio tasks.", "", {(): len(asyncio.all_tasks())})
        yield from self.metrics()


def gauge(name: str, text: str, labels: str, values: Mapping[tuple[str, ...], float]) -> Metric:
    """Builds a gauge. `labels` has the label names, separated by spaces, and each key of `values` has their values."""
    family = GaugeMetricFamily(name, text, labels=labels.split())
    for label_values, value in values.items():
        family.add_metric(label_values, value)
    return family


def counter(name: str, text: str, labels: str, values: Mapping[tuple[str, ...], float]) -> Metric:
    """Builds a counter from the same arguments as `gauge`."""
    family = CounterMetricFamily(name, text, labels=labels.split())
    for label_values, value in values.items():
        family.add_metric(label_values, value)
    return family


def build_api_request_counter(requests: Mapping[tuple[str, str, int], int]) -> Metric:
    """Builds the counter of API requests from their numbers by verb, resource and HTTP status."""
    return counter(
        "devledger_api_requests_total",
        "Requests to the API server. Code 0 means that it was not reached.",
        "verb resource code",
        {(verb, resource, str(code)): count for (verb, resource, code), count in requests.items()},
    )


async def serve(address: str, probes: Probes) -> None:
    """Serves until it is cancelled. With an empty address it returns at once."""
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
        problem = checks[request.path]()
        if problem:
            return web.Response(status=503, text=f"{problem}\n")
        return web.Response(status=200, text="ok\n")

    runner = web.ServerRunner(web.Server(answer, access_log=None), shutdown_timeout=1)
    await runner.setup()
    try:
        host, port = split_address(address)
        await web.TCPSite(runner, host, port).start()
        await asyncio.Future()  # Nothing completes this, so it waits until the task is cancelled.
    except OSError as error:
        raise InputError(f"--listen {address}: {error.strerror}") from None
    finally:
        await runner.cleanup()
