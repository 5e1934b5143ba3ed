"""Credentials that someone else issues: an exec plugin, or one of the older auth providers."""

import asyncio
import base64
import logging
import os
import shlex
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import aiohttp
import orjson
from pydantic import ValidationError

from devledger.api.errors import InputError, describe
from devledger.api.model import Json, Model, Time
from devledger.cluster.kubeconfig import Cluster, Exec, Header, Provider, ProviderConfig

log = logging.getLogger(__name__)

LOGIN_SECONDS = 600  # Someone may have to find a browser and a second factor.


class Issued(Model):
    """An ExecCredential's status."""

    token: Header | None = None
    client_certificate_data: str | None = None
    client_key_data: str | None = None
    expiration_timestamp: Time | None = None

    @property
    def expired(self) -> bool:
        return self.expiration_timestamp is not None and self.expiration_timestamp <= datetime.now(UTC)


class _ExecCredential(Model):
    status: Issued


async def _output(command: Sequence[str], env: Mapping[str, str], *, interactive: bool, hint: str = "") -> bytes:
    """Its stderr stays ours, since that is where it asks someone to log in."""
    plugin = f"the credential plugin {command[0]}"
    stdin = None if interactive else asyncio.subprocess.DEVNULL
    try:
        process = await asyncio.create_subprocess_exec(
            *command, env={**os.environ, **env}, stdin=stdin, stdout=asyncio.subprocess.PIPE
        )
    except (OSError, ValueError) as error:
        raise InputError(" ".join(f"{plugin} cannot be started: {error}. {hint}".split())) from None
    try:
        output, _ = await asyncio.wait_for(process.communicate(), LOGIN_SECONDS)
    except TimeoutError:
        raise InputError(f"{plugin} gave no answer in {LOGIN_SECONDS} s") from None
    finally:
        if process.returncode is None:
            process.kill()
    if process.returncode:
        raise InputError(f"{plugin} failed with exit status {process.returncode}")
    return output


def _cluster_info(cluster: Cluster) -> Json:
    extensions = {each.name: each.extension for each in cluster.extensions}
    return cluster.model_dump(
        by_alias=True,
        exclude_defaults=True,
        include={"server", "tls_server_name", "insecure_skip_tls_verify", "proxy_url"},
    ) | {
        "certificate-authority-data": base64.b64encode(cluster.authority).decode(),
        "config": extensions.get("client.authentication.k8s.io/exec"),
    }


async def from_plugin(plugin: Exec, cluster: Cluster) -> Issued:
    name = f"the credential plugin {plugin.command}"
    interactive = plugin.interactive_mode != "Never" and os.isatty(0)
    if plugin.interactive_mode == "Always" and not interactive:
        raise InputError(f"{name} has interactiveMode Always, but standard input is no terminal")
    spec: Json = {"interactive": interactive}
    if plugin.provide_cluster_info:
        spec["cluster"] = _cluster_info(cluster)
    request = orjson.dumps({"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}).decode()
    env = {each.name: each.value for each in plugin.env} | {"KUBERNETES_EXEC_INFO": request}
    output = await _output([plugin.command, *plugin.args], env, interactive=interactive, hint=plugin.install_hint)
    try:
        issued = _ExecCredential.model_validate_json(output).status
    except ValidationError as error:
        raise InputError(f"{name} printed no ExecCredential: {describe(error)}") from None
    if not (issued.token or issued.client_certificate_data):
        raise InputError(f"{name} gave neither a token nor a client certificate")
    return issued


async def from_provider(provider: Provider, kubeconfig: str) -> Issued:
    try:
        return await (_oidc(provider.config, kubeconfig) if provider.name == "oidc" else _gcp(provider.config))
    except (aiohttp.ClientError, OSError, ValueError, LookupError, TypeError) as error:
        cause = describe(error) if isinstance(error, ValidationError) else f"{type(error).__name__}: {error}"
        raise InputError(f"the auth-provider {provider.name} gave no token: {cause}") from None


async def _gcp(config: ProviderConfig) -> Issued:
    if config.access_token and not config.cmd_path:
        return Issued(token=config.access_token)
    output = await _output([config.cmd_path or "gcloud", *shlex.split(config.cmd_args)], {}, interactive=False)
    credential = orjson.loads(output)["credential"]
    return Issued(token=credential["access_token"], expiration_timestamp=credential["token_expiry"])


def _id_token(token: str) -> Issued:
    claims = orjson.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))
    return Issued(token=token, expiration_timestamp=claims["exp"])


async def _oidc(config: ProviderConfig, kubeconfig: str) -> Issued:
    with suppress(ValueError, LookupError):
        if not (stored := _id_token(config.id_token)).expired:
            return stored
    if not config.refresh_token:
        raise InputError("the auth-provider oidc has neither a valid id-token nor a refresh-token; log in again")
    from devledger.cluster.oidc_refresh import refresh_tokens

    tokens = await refresh_tokens(config)
    issued = _id_token(tokens["id_token"])
    if (successor := tokens.get("refresh_token") or config.refresh_token) != config.refresh_token:
        _hand_on(Path(kubeconfig), {config.refresh_token: successor, config.id_token: tokens["id_token"]})
    return issued


def _hand_on(kubeconfig: Path, successors: Mapping[str, str]) -> None:
    """A refresh token may be good only once, and kubectl would be left with the spent one."""
    file = kubeconfig.resolve()
    try:
        content = file.read_bytes()
        for spent in filter(None, successors):
            content = content.replace(spent.encode(), successors[spent].encode())
        with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as draft:
            draft.write(content)
        shutil.copymode(file, draft.name)
        os.replace(draft.name, file)
    except OSError as error:
        log.warning("%s: cannot save the new refresh-token: %s", kubeconfig, error.strerror)
