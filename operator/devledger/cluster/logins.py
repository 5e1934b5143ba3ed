"""Gets credentials that another program or service issues: an exec plugin, or the `gcp` or `oidc` auth provider.

The `kubernetes` package refreshes OIDC tokens (see `oidc_refresh.py`). Commands are run here, because the package's
runners cannot do what the manual promises. They have no time limit and cannot be cancelled. They capture stderr, where
a plugin asks the user to log in. They ignore `interactiveMode`, so a plugin could consume a file that is piped to
devledger. The package also saves a refresh token by rewriting the whole kubeconfig, which loses its comments.
"""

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

from devledger.api.errors import InputError, describe_validation_error
from devledger.api.model import Json, Model, Time
from devledger.cluster.kubeconfig import AuthProvider, Cluster, ExecPlugin, HeaderValue, ProviderConfig

log = logging.getLogger(__name__)

LOGIN_SECONDS = 600  # The user may have to find a browser and a second factor.

_STDIN = 0
_EXEC_EXTENSION = "client.authentication.k8s.io/exec"


class IssuedCredential(Model):
    """The result of a login, in the form of an ExecCredential's status."""

    token: HeaderValue | None = None
    client_certificate_data: str | None = None
    client_key_data: str | None = None
    expiration_timestamp: Time | None = None

    @property
    def is_expired(self) -> bool:
        return self.expiration_timestamp is not None and self.expiration_timestamp <= datetime.now(UTC)


class _ExecCredential(Model):
    status: IssuedCredential


async def _run_command(
    command: Sequence[str], env: Mapping[str, str], *, interactive: bool, install_hint: str = ""
) -> bytes:
    """Runs a login command and returns its output. It shares our stderr, where it may ask the user to log in."""
    subject = f"the credential plugin {command[0]}"
    stdin = None if interactive else asyncio.subprocess.DEVNULL
    try:
        process = await asyncio.create_subprocess_exec(
            *command, env={**os.environ, **env}, stdin=stdin, stdout=asyncio.subprocess.PIPE
        )
    except (OSError, ValueError) as error:
        message = f"{subject} cannot be started: {error}. {install_hint}"
        raise InputError(" ".join(message.split())) from None  # The hint may have several lines.
    try:
        output, _ = await asyncio.wait_for(process.communicate(), LOGIN_SECONDS)
    except TimeoutError:
        raise InputError(f"{subject} gave no answer in {LOGIN_SECONDS} s") from None
    finally:
        if process.returncode is None:
            process.kill()
    if process.returncode:
        raise InputError(f"{subject} failed with exit status {process.returncode}")
    return output


def _describe_cluster(cluster: Cluster) -> Json:
    """Builds the `spec.cluster` that a plugin with `provideClusterInfo` receives."""
    description = cluster.model_dump(
        by_alias=True,
        exclude_defaults=True,
        include={"server", "tls_server_name", "insecure_skip_tls_verify", "proxy_url"},
    )
    extensions = {entry.name: entry.extension for entry in cluster.extensions}
    description["certificate-authority-data"] = base64.b64encode(cluster.authority).decode()
    description["config"] = extensions.get(_EXEC_EXTENSION)
    return description


async def run_exec_plugin(plugin: ExecPlugin, cluster: Cluster) -> IssuedCredential:
    subject = f"the credential plugin {plugin.command}"
    interactive = plugin.interactive_mode != "Never" and os.isatty(_STDIN)
    if plugin.interactive_mode == "Always" and not interactive:
        raise InputError(f"{subject} has interactiveMode Always, but standard input is no terminal")

    spec: Json = {"interactive": interactive}
    if plugin.provide_cluster_info:
        spec["cluster"] = _describe_cluster(cluster)
    request = {"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}
    env = {variable.name: variable.value for variable in plugin.env}
    env["KUBERNETES_EXEC_INFO"] = orjson.dumps(request).decode()
    command = [plugin.command, *plugin.args]
    output = await _run_command(command, env, interactive=interactive, install_hint=plugin.install_hint)

    try:
        credential = _ExecCredential.model_validate_json(output).status
    except ValidationError as error:
        raise InputError(f"{subject} printed no ExecCredential: {describe_validation_error(error)}") from None
    if not (credential.token or credential.client_certificate_data):
        raise InputError(f"{subject} gave neither a token nor a client certificate")
    return credential


async def ask_auth_provider(provider: AuthProvider, kubeconfig: str) -> IssuedCredential:
    """Gets a token from an auth provider. `kubeconfig` is the file in which a new OIDC refresh token is saved."""
    try:
        if provider.name == "oidc":
            return await _get_oidc_token(provider.config, kubeconfig)
        return await _get_gcp_token(provider.config)
    except (aiohttp.ClientError, OSError, ValueError, LookupError, TypeError) as error:
        cause = (
            describe_validation_error(error)
            if isinstance(error, ValidationError)
            else f"{type(error).__name__}: {error}"
        )
        raise InputError(f"the auth-provider {provider.name} gave no token: {cause}") from None


async def _get_gcp_token(config: ProviderConfig) -> IssuedCredential:
    if config.access_token and not config.cmd_path:
        return IssuedCredential(token=config.access_token)
    command = [config.cmd_path or "gcloud", *shlex.split(config.cmd_args)]
    output = await _run_command(command, {}, interactive=False)
    credential = orjson.loads(output)["credential"]
    return IssuedCredential(token=credential["access_token"], expiration_timestamp=credential["token_expiry"])


def _parse_id_token(token: str) -> IssuedCredential:
    """Reads the expiry from a JWT. Checking its signature is the API server's job."""
    payload = token.split(".")[1]
    claims = orjson.loads(base64.urlsafe_b64decode(payload + "=="))  # A JWT leaves the base64 padding out.
    return IssuedCredential(token=token, expiration_timestamp=claims["exp"])


async def _get_oidc_token(config: ProviderConfig, kubeconfig: str) -> IssuedCredential:
    with suppress(ValueError, LookupError):  # A missing or malformed token is refreshed like an expired one.
        stored = _parse_id_token(config.id_token)
        if not stored.is_expired:
            return stored
    if not config.refresh_token:
        raise InputError("the auth-provider oidc has neither a valid id-token nor a refresh-token; log in again")

    from devledger.cluster.oidc_refresh import refresh_tokens  # This loads the `kubernetes` package.

    tokens = await refresh_tokens(config)
    credential = _parse_id_token(tokens["id_token"])
    next_refresh_token = tokens.get("refresh_token")
    if next_refresh_token and next_refresh_token != config.refresh_token:
        replacements = {config.refresh_token: next_refresh_token, config.id_token: tokens["id_token"]}
        _save_tokens(Path(kubeconfig), replacements)
    return credential


def _save_tokens(kubeconfig: Path, replacements: Mapping[str, str]) -> None:
    """Replaces old tokens with new ones in the kubeconfig, and leaves the rest of its text as it is.

    A refresh token may be valid only once, so without this kubectl would be left with a spent one.
    """
    file = kubeconfig.resolve()
    try:
        content = file.read_bytes()
        for old_token, new_token in replacements.items():
            if old_token:
                content = content.replace(old_token.encode(), new_token.encode())
        with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as draft:
            draft.write(content)
        shutil.copymode(file, draft.name)
        os.replace(draft.name, file)
    except OSError as error:
        log.warning("%s: cannot save the new refresh-token: %s", kubeconfig, error.strerror)
