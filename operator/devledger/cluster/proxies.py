"""Chooses the proxy for a server, by kubectl's rules.

The standard library, and so aiohttp, reads NO_PROXY differently: it does not understand CIDRs, for example.
"""

import ipaddress
from collections.abc import Mapping
from contextlib import suppress

from yarl import URL

from devledger.api.errors import InputError

_ALWAYS_DIRECT = ("localhost", "127.0.0.0/8", "::1")


def _read_variable(environment: Mapping[str, str], name: str) -> str:
    """Reads a proxy variable, which may be spelt in upper or in lower case."""
    return environment.get(name) or environment.get(name.lower(), "")


def _entry_matches(entry: str, server: URL) -> bool:
    """Tells whether an entry of NO_PROXY covers the server. It is `*`, a domain, an address or a CIDR."""
    host = server.host or ""
    has_port = entry.count(":") == 1 or "]:" in entry  # A bare IPv6 address has several colons.
    if has_port:
        entry = entry.removesuffix(f":{server.port}")  # An entry with another port stays, and matches nothing.
    with suppress(ValueError):  # Unless both are addresses, they are compared as names.
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip("[]"), strict=False)
    domain = entry.removeprefix("*").removeprefix(".")
    return entry in ("*", host) or host.endswith(f".{domain}")


def _is_reached_directly(server: URL, environment: Mapping[str, str]) -> bool:
    no_proxy_entries = _read_variable(environment, "NO_PROXY").lower().replace(",", " ").split()
    return any(_entry_matches(entry, server) for entry in (*_ALWAYS_DIRECT, *no_proxy_entries))


def _parse_proxy_url(text: str, source: str) -> str:
    """Checks a proxy's URL, and adds `http://` if it has no scheme. `source` names the setting, for messages."""
    try:
        proxy = URL(text if "://" in text else f"http://{text}")
    except ValueError:
        proxy = URL()
    if not proxy.host:
        raise InputError(f"{source}: must be a URL like http://HOST:PORT")
    if proxy.scheme not in ("http", "https"):
        raise InputError(f"{source}: a {proxy.scheme}:// proxy is not supported; use an HTTP proxy, or `kubectl proxy`")
    return str(proxy)


def choose(server: str, proxy_url: str | None, environment: Mapping[str, str]) -> str | None:
    """Returns the proxy to use, or None for a direct connection. A kubeconfig's `proxy_url` overrides the variables."""
    server_url = URL(server)
    if proxy_url:
        return _parse_proxy_url(proxy_url, "proxy-url")
    variable = f"{server_url.scheme.upper()}_PROXY"
    proxy_from_environment = _read_variable(environment, variable)
    if not proxy_from_environment or _is_reached_directly(server_url, environment):
        return None
    return _parse_proxy_url(proxy_from_environment, variable)
