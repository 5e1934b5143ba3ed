"""Reads one context of a kubeconfig, by kubectl's rules.

The models mirror the file's sections. A field that names a file holds that file's content once it is parsed, so two
results are equal exactly when no credential has changed.

The `kubernetes` package's loader is not used. It ignores impersonation, lets the last of several files choose the
current context where kubectl takes the first, and writes keys to temporary files.
"""

import base64
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar
from urllib.parse import quote

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from yarl import URL

from devledger.api.errors import InputError, describe_validation_error


def _resolve_path(path: str, info: ValidationInfo) -> str:
    """Resolves a relative path against the folder of the kubeconfig, whose path is the validation's context."""
    return os.path.join(os.path.dirname(info.context or ""), path)


def _resolve_command(command: str, info: ValidationInfo) -> str:
    """Resolves a command that is a path. A bare name is left to be looked up in $PATH."""
    return _resolve_path(command, info) if os.sep in command else command


def _read_file(path: object, info: ValidationInfo) -> bytes:
    file = _resolve_path(str(path), info)
    try:
        content = Path(file).read_bytes().strip()
    except OSError as error:
        raise ValueError(f"{file}: {error.strerror}") from None
    if not content:
        raise ValueError(f"{file} is empty")
    return content


def _decode_base64(text: object) -> bytes:
    try:
        return base64.b64decode("".join(str(text).split()), validate=True)
    except ValueError:
        raise ValueError("must be base64") from None


def _check_one_line(text: str) -> str:
    if not text.strip().isprintable():
        raise ValueError("must be one line of text")
    return text.strip()


def _check_server_url(text: str) -> str:
    url = URL(text)
    if url.scheme not in ("http", "https") or not url.host or url.user or url.password:
        raise ValueError("must be a URL like https://HOST:PORT")
    return text.rstrip("/")


FileContent = Annotated[bytes, BeforeValidator(_read_file)]
"""A field that is written as a path and holds the file's content, so that a rotated file gives a different value."""
Base64Content = Annotated[bytes, BeforeValidator(_decode_base64)]
HeaderValue = Annotated[str, AfterValidator(_check_one_line)]
"""Text that is sent in an HTTP header, and so must not contain a line break."""


class Section(BaseModel):
    """A part of a kubeconfig. Most keys there are spelt with hyphens."""

    model_config = ConfigDict(
        alias_generator=lambda name: name.replace("_", "-"), coerce_numbers_to_str=True, frozen=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_unused_fields(cls, fields: object) -> object:
        """Drops what kubectl ignores: an empty value, and a file such as `client-key` beside `client-key-data`."""
        if not isinstance(fields, dict):
            return fields
        used_fields = {}
        for key, value in fields.items():
            is_empty = value in (None, "")
            has_inline_data = fields.get(f"{key}-data")
            if not is_empty and not has_inline_data:
                used_fields[key] = value
        return used_fields


class Extension(Section):
    name: str
    extension: Any = None


class Cluster(Section):
    server: Annotated[HeaderValue, AfterValidator(_check_server_url)]
    certificate_authority: FileContent = b""
    certificate_authority_data: Base64Content = b""
    insecure_skip_tls_verify: bool = False
    tls_server_name: HeaderValue | None = None
    proxy_url: str | None = None
    extensions: tuple[Extension, ...] = ()

    @property
    def authority(self) -> bytes:
        return self.certificate_authority_data or self.certificate_authority


class EnvVariable(Section):
    name: str
    value: str = ""


class ExecPlugin(Section):
    api_version: str = Field(alias="apiVersion")
    command: Annotated[str, AfterValidator(_resolve_command)]
    args: tuple[str, ...] = ()
    env: tuple[EnvVariable, ...] = ()
    install_hint: str = Field(default="", alias="installHint")
    interactive_mode: Literal["Never", "IfAvailable", "Always"] = Field(default="IfAvailable", alias="interactiveMode")
    provide_cluster_info: bool = Field(default=False, alias="provideClusterInfo")


class ProviderConfig(Section):
    # For the provider `oidc`.
    id_token: HeaderValue = ""
    refresh_token: str = ""
    client_id: str = ""
    client_secret: str = ""
    idp_issuer_url: str = ""
    idp_certificate_authority: FileContent = b""
    idp_certificate_authority_data: Base64Content = b""
    # For the provider `gcp`.
    access_token: HeaderValue = ""
    cmd_path: str = ""
    cmd_args: str = ""


class AuthProvider(Section):
    name: Literal["oidc", "gcp"]
    config: ProviderConfig


class User(Section):
    token: HeaderValue = ""
    token_file: Annotated[HeaderValue, BeforeValidator(_read_file)] = Field(default="", alias="tokenFile")
    username: str = ""
    password: str = ""
    client_certificate: FileContent = b""
    client_certificate_data: Base64Content = b""
    client_key: FileContent = b""
    client_key_data: Base64Content = b""
    exec: ExecPlugin | None = None
    auth_provider: AuthProvider | None = None
    as_user: HeaderValue = Field(default="", alias="as")
    as_uid: HeaderValue = ""
    as_groups: tuple[HeaderValue, ...] = ()
    as_user_extra: dict[str, tuple[HeaderValue, ...]] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_impersonation(self) -> "User":
        if not self.as_user and (self.as_uid or self.as_groups or self.as_user_extra):
            raise ValueError("as-uid, as-groups and as-user-extra need `as`")
        return self

    def impersonation_headers(self) -> list[tuple[str, str]]:
        """Returns the headers that make the server treat a request as another user's."""
        headers = [("Impersonate-User", self.as_user), ("Impersonate-Uid", self.as_uid)]
        for group in self.as_groups:
            headers.append(("Impersonate-Group", group))
        for key, values in self.as_user_extra.items():
            for value in values:
                headers.append((f"Impersonate-Extra-{quote(key, safe='')}", value))
        return [(name, value) for name, value in headers if value]


class _Context(Section):
    cluster: str
    user: str = ""
    namespace: str = "default"


class _NamedEntry(Section):
    """An item of `contexts`, `clusters` or `users`. Its content is validated only if it is used, as in kubectl."""

    model_config = ConfigDict(extra="allow")
    name: str = ""


class _Kubeconfig(Section):
    current_context: str = ""
    contexts: tuple[_NamedEntry, ...] = ()
    clusters: tuple[_NamedEntry, ...] = ()
    users: tuple[_NamedEntry, ...] = ()


class Access(Section):
    """A resolved context: a cluster, and the user to connect as."""

    origin: str
    """The file that describes the user."""
    cluster: Cluster
    user: User
    context: str | None = None
    namespace: str = "default"


SectionT = TypeVar("SectionT", bound=Section)


def _parse(model: type[SectionT], fields: object, file: str, location: str = "") -> SectionT:
    """Validates a part of a kubeconfig. `location` says where in `file` it is, for the error's message."""
    try:
        return model.model_validate(fields, context=os.path.abspath(file))
    except ValidationError as error:
        raise InputError(f"{file}: not a usable kubeconfig: {describe_validation_error(error, location)}") from None


def _load_files(files: str) -> dict[str, _Kubeconfig]:
    """Loads those files of a list like $KUBECONFIG that exist, in order."""
    # An agent in a pod has no kubeconfig, and so is spared the import of YAML.
    from devledger.api.documents import read_documents

    configs = {}
    for listed_file in files.split(os.pathsep):
        file = os.path.expanduser(listed_file)
        if os.path.exists(file):
            first_document = next(iter(read_documents(file)), {})
            configs[file] = _parse(_Kubeconfig, first_document, file)
    return configs


def _find_current_context(configs: Mapping[str, _Kubeconfig]) -> str | None:
    for config in configs.values():
        if config.current_context:
            return config.current_context
    return None


def read(files: str, context: str | None) -> Access:
    """Resolves a context, by default the current one.

    `files` is a list like $KUBECONFIG. The first file that has a given name, or a current context, decides it.
    """
    configs = _load_files(files)
    if not configs:
        raise InputError(f"{files}: no such kubeconfig; name one with --kubeconfig or $KUBECONFIG")

    def find_entry(model: type[SectionT], section: str, name: str) -> tuple[SectionT, str]:
        """Returns the context, cluster or user of that name, and the file that has it."""
        for file, config in configs.items():
            for entry in getattr(config, f"{section}s"):
                if entry.name == name:
                    fields = entry.model_extra.get(section, {})
                    return _parse(model, fields, file, f"{section}s[{name}]"), file
        raise InputError(f'{files}: not a usable kubeconfig: it has no {section} "{name}"')

    context_name = context or _find_current_context(configs)
    if not context_name:
        raise InputError(f"{files}: not a usable kubeconfig: it has no current-context")
    chosen, origin = find_entry(_Context, "context", context_name)
    cluster, _ = find_entry(Cluster, "cluster", chosen.cluster)
    if chosen.user:
        user, origin = find_entry(User, "user", chosen.user)
    else:
        user = User()
    return Access(origin=origin, cluster=cluster, user=user, context=context_name, namespace=chosen.namespace)
