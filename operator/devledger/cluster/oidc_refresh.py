"""Trades an OIDC refresh token for new tokens, through the `kubernetes` package.

Importing that package costs about 10 MiB, so this module is imported only when a token has to be refreshed.
"""

import base64
import os

import aiohttp
from kubernetes.aio.config import ConfigException
from kubernetes.aio.config.openid import OpenIDRequestor

from devledger.api.model import Json
from devledger.cluster import proxies, tls
from devledger.cluster.kubeconfig import ProviderConfig


class _VerifyingRequestor(OpenIDRequestor):  # type: ignore[misc]
    """The package's OIDC client, on a session that follows kubectl's rules for TLS and proxies.

    The package's own session does not verify the issuer's certificate unless the kubeconfig names an authority for it,
    and it does not understand CIDRs in NO_PROXY.
    """

    def __init__(self, config: ProviderConfig) -> None:
        super().__init__(config.client_id, config.client_secret, config.idp_issuer_url)
        self._provider_config = config

    def _client_session(self) -> aiohttp.ClientSession:
        config = self._provider_config
        trust = tls.build_context(config.idp_certificate_authority_data or config.idp_certificate_authority)
        proxy = proxies.choose(config.idp_issuer_url, None, os.environ)
        return aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=trust), proxy=proxy, raise_for_status=True)

    async def _post(self, session: aiohttp.ClientSession, url: str, **options: object) -> object:
        """Sends the client's secret to the token endpoint only. The package would send it with discovery too."""
        config = self._provider_config
        secret = base64.b64encode(f"{config.client_id}:{config.client_secret}".encode()).decode()
        return await super()._post(session, url, headers={"Authorization": f"Basic {secret}"}, **options)


async def refresh_tokens(config: ProviderConfig) -> Json:
    """Returns the issuer's answer, which has an `id_token` and may have a new `refresh_token`."""
    try:
        tokens: Json = await _VerifyingRequestor(config).refresh_token(config.refresh_token)
    except ConfigException as error:
        # The package's message leaves out the URL and the HTTP status, which the error that it caught has.
        raise error.__context__ or ValueError(str(error)) from None
    return tokens
