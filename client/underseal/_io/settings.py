"""How this device reaches the relay or the issuer. A proxy only ever carries these hops."""

import ssl
from importlib.util import find_spec
from typing import NamedTuple, Self
from urllib.request import getproxies, proxy_bypass

import httpcore
import httpx

from underseal._options import Options
from underseal_core.errors import ConfigError
from underseal_core.urls import host_of, is_loopback


class ConnectionSettings(NamedTuple):
    """The arguments of a runtime."""

    ssl_context: ssl.SSLContext
    proxy: httpcore.Proxy | None

    @classmethod
    def to(cls, url: str, options: Options) -> Self:
        host, proxy = host_of(url, "the address"), options.get("proxy")
        if "proxy" not in options and not is_loopback(host) and not proxy_bypass(host):
            proxies = getproxies()
            proxy = proxies.get("https") or proxies.get("all")
        # Loading the trust store is slow, and plain loopback has no use for it.
        secure = url.lower().startswith("https:")
        tls = options.get("tls") or (
            httpx.create_ssl_context() if secure else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        )
        if not proxy:
            return cls(tls, None)
        try:
            through = httpx.Proxy(proxy if "://" in proxy else f"http://{proxy}")
        except (ValueError, httpx.InvalidURL):  # Their text can hold the proxy's password.
            raise ConfigError("the proxy must be an http, https or socks5 address") from None
        if through.url.scheme.startswith("socks") and find_spec("socksio") is None:
            raise ConfigError("a SOCKS proxy needs one more package: pip install socksio")
        return cls(tls, httpcore.Proxy(str(through.url), through.raw_auth))
