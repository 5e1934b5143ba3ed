"""Serves /healthz, /readyz and /metrics, and has helpers that build Prometheus metrics.

Any pod can reach this port. So a metric with a `namespace` or a `pod` label is private: it is served only for a bearer
token that `Probes.check_token` accepts. A request without a token gets all other metrics.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from devledger.api.errors import InputError
from devledger.runtime.settings import split_address

Check = Callable[[], str | None]
"""Returns what is wrong, or None if all is well."""

_PRIVATE_LABELS = frozenset({"namespace", "pod"})


class Access(Enum):
    """Whether a token may read the private metrics."""

    ALLOWED = auto()
    UNAUTHENTICATED = auto()
    FORBIDDEN = auto()
    UNKNOWN = auto()
    """There is no token, or it cannot be checked. The public metrics are served even so."""


@dataclass(frozen=True)
class Probes:
    """What a process answers on its HTTP port. This is also a Prometheus collector."""

    dead: Check
    """The liveness check, behind /healthz."""
    unready: Check
    """The readiness check, behind /readyz."""
    metrics: Callable[[], Iterable[Metric]]
    check_token: Callable[[str], Awaitable[Access]] | None = None
    """Without it, private metrics are served to nobody."""

    def collect(self) -> Iterable[Metric]:
        yield gauge("devledger_tasks", "The process's asyncio tasks.", "", {(): len(asyncio.all_tasks())})
        yield from self.metrics()


@dataclass(frozen=True)
class _PublicMetrics:
    """A collector that leaves the private metrics of a registry out, and reports how many series that were."""

    registry: CollectorRegistry

    def collect(self) -> Iterable[Metric]:
        withheld_count = 0
        for family in self.registry.collect():
            if all(_PRIVATE_LABELS.isdisjoint(sample.labels) for sample in family.samples):
                yield family
            else:
                withheld_count += len(family.samples)
        if withheld_count:
            text = "Series that name pods, and were left out because the request had no token that could be checked."
            yield gauge("devledger_series_withheld", text, "", {(): withheld_count})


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


async def _answer_scrape(request: web.BaseRequest, probes: Probes, registry: CollectorRegistry) -> web.Response:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    access = Access.UNKNOWN
    if probes.check_token and scheme.lower() == "bearer" and token:
        access = await probes.check_token(token)
    # A wrong token fails the scrape, so that Prometheus shows the mistake.
    if access is Access.UNAUTHENTICATED:
        text = "the API server does not accept this token\n"
        return web.Response(status=401, text=text, headers={"WWW-Authenticate": "Bearer"})
    if access is Access.FORBIDDEN:
        return web.Response(status=403, text="this token needs the ClusterRole devledger-metrics-reader\n")
    body = generate_latest(registry if access is Access.ALLOWED else _PublicMetrics(registry))
    return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})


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
            return await _answer_scrape(request, probes, registry)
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
