"""Who may call: keys, the admin token, and what a browser's page may do."""

import base64
import ipaddress
import re
import socket
from contextlib import suppress
from functools import lru_cache

from serving.config.settings import Listener, Secrets, digest
from serving.errors import Code, ServingError
from serving.gateway.net.exchange import Headers

_PORT = re.compile(rb":\d*$")


def no_key() -> ServingError:
    text = "The key is missing or wrong. Send it as `Authorization: Bearer KEY`."
    return ServingError(Code.UNAUTHENTICATED, text)


def _given(headers: Headers, basic: bool) -> bytes | None:
    """The digest of a bearer token, or of the password that a browser asks for."""
    kind, _, given = headers.get(b"authorization", b"").partition(b" ")
    if basic and kind.lower() == b"basic":
        with suppress(ValueError):
            return digest(base64.b64decode(given).partition(b":")[2].strip())
    return digest(given.strip()) if kind.lower() == b"bearer" else None


def is_loopback(host: str) -> bool:
    name = host.strip("[]").lower().removesuffix(".")
    with suppress(ValueError):
        address = ipaddress.ip_address(name)
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback
    return name == "localhost" or name.endswith(".localhost")


class Guard:
    def __init__(self, listener: Listener, secrets: Secrets) -> None:
        self._listener, self._secrets = listener, secrets
        self.needs_keys = bool(secrets.api_keys)
        self.has_admin_token = bool(secrets.admin_token)
        verifies = any(tls and tls.client_verify for tls in (secrets.grpc_tls, secrets.rest_tls))
        self.reloads_need_token = bool(self.needs_keys or verifies or listener.admin_token_file)
        self._allowed = {name.lower() for name in listener.allowed_hosts}
        self._local_only = is_loopback(listener.host)
        self.is_own_host = lru_cache(64)(self._is_own_host)

    def has_key(self, headers: Headers) -> bool:
        if not self.needs_keys:
            return True
        given = _given(headers, basic=True)
        return given in self._secrets.api_keys or given == self._secrets.admin_token

    def is_admin(self, headers: Headers) -> bool:
        # A browser sends a Basic password by itself, even when another site makes the request.
        return _given(headers, basic=False) == self._secrets.admin_token

    def _is_own_host(self, host: bytes) -> bool:
        """Whether a Host header could not be that of a page whose name was pointed at loopback."""
        name = _PORT.sub(b"", host.strip()).decode(errors="replace").lower()
        own = name in ("", "0.0.0.0", socket.gethostname().lower()) or name in self._allowed
        return own or is_loopback(name) or not self._local_only

    def check_browser(self, method: bytes, path: bytes, headers: Headers) -> None:
        """Refuse what a page of another site asks of a browser."""
        api, host = path[:4].lower() in (b"/v1/", b"/v2/", b"/v2"), headers.get(b"host", b"")
        if api and (self._listener.rest_api_enable_cors_support or method == b"OPTIONS"):
            return
        if self._is_cross_site(method, headers, host):
            cure = " To allow that, add --rest_api_enable_cors_support." * api
            raise ServingError(Code.PERMISSION_DENIED, f"A page of another site sent this.{cure}")
        # A page may set its own User-Agent, but cannot take Accept-Language away.
        browser = headers.get(b"user-agent", b"").startswith(b"Mozilla/") or any(
            name in headers for name in (b"origin", b"sec-fetch-site", b"referer")
        )
        private = path.startswith((b"/admin", b"/ui")) or (
            not api and b"accept-language" in headers
        )
        if (browser or private) and not self.is_own_host(host):
            name = host[:200].decode(errors="replace")
            text = f"This server listens on loopback, and is not {name!r}. See --allowed_hosts."
            raise ServingError(Code.PERMISSION_DENIED, text)

    def _is_cross_site(self, method: bytes, headers: Headers, host: bytes) -> bool:
        if site := headers.get(b"sec-fetch-site"):
            follows_link = method == b"GET" and headers.get(b"sec-fetch-dest") == b"document"
            return site not in (b"same-origin", b"none") and not follows_link
        if b"origin" not in headers:
            return False
        origin = headers[b"origin"].strip().lower().partition(b"://")[2]
        named = _PORT.sub(b"", origin).decode(errors="replace")
        return origin != host.strip().lower() and named not in self._allowed
