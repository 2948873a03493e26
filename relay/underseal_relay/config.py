"""The relay's configuration, and the files that it names."""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from ipaddress import ip_network
from pathlib import Path
from typing import Any, Literal

import msgspec

from underseal_core import dates, urls
from underseal_core.errors import ConfigError
from underseal_core.schema import NodeName, Record
from underseal_net import sockets
from underseal_net.server import certificates, credentials
from underseal_net.server.certificates import Certificate
from underseal_net.server.tls import tls_context
from underseal_net.storage import files

MAX_WORKERS = 256
MAX_NAMES = 50_000  # Of nodes, over all the reloads of one run.
MIN_RATE = 0.001
MAX_RATE = 1_000_000


class TlsFiles(Record):
    certificate: str
    key: str


class RelayConfig(Record):
    version: Literal[1]
    nodes: dict[str, Any]  # Strings; checked below, where an error can name the node.
    listen: str = "127.0.0.1:8080"
    workers: int = 1
    rate: float = 500  # Requests a second from one address; 0 lifts the limit.
    trusted_proxies: tuple[str, ...] = ()
    metrics_listen: str | None = None
    credential_file: str | None = None
    gateway_ca_file: str | None = None
    tls: TlsFiles | None = None

    def __post_init__(self) -> None:
        if len(self.nodes) > MAX_NAMES:
            raise ValueError(f"nodes has more than {MAX_NAMES:,} entries")
        for name, url in self.nodes.items():
            _check_node(name, url)
        if not 1 <= self.workers <= MAX_WORKERS:
            raise ValueError(f"workers must be from 1 to {MAX_WORKERS}")
        if self.rate and not MIN_RATE <= self.rate <= MAX_RATE:
            raise ValueError(f"rate must be from {MIN_RATE} to {MAX_RATE}, or 0 for no limit")
        for proxy in self.trusted_proxies:
            _check_proxy(proxy)
        if self.metrics_listen is not None:
            sockets.split_address(self.metrics_listen, "metrics_listen")
        if self.needs_proxy() and not self.trusted_proxies:
            raise ValueError(
                "listen is not a loopback address, so it needs TLS: in a configuration file, add a "
                "[tls] table with certificate and key, or list the proxies that end TLS in "
                "trusted_proxies"
            )

    def needs_proxy(self) -> bool:
        """Says whether plain HTTP could reach the relay from another machine."""
        host = sockets.split_address(self.listen, "listen")[0]
        return self.tls is None and not urls.is_loopback(host)


def _check_node(name: str, url: object) -> None:
    if name in RelayConfig.__struct_fields__ and "://" not in str(url):
        raise ValueError(f"{name} stands below [nodes], which makes it a node; move it to the top")
    try:
        msgspec.convert(name, NodeName)
    except msgspec.ValidationError:
        raise ValueError(
            f"nodes: {name!a} cannot be a name; use up to 63 letters, digits, '.', '_' and '-', "
            "starting with a letter or digit"
        ) from None
    if not isinstance(url, str):
        raise ValueError(f"nodes.{name} must be an address in quotes; quote a name with a dot too")
    urls.require_https(url, f"nodes.{name}")


def _check_proxy(proxy: str) -> None:
    try:
        network = ip_network(proxy)
    except ValueError:
        raise ValueError(
            f"trusted_proxies: {proxy!a} must be an address, or a network like 10.0.0.0/8"
        ) from None
    if not network.prefixlen:
        raise ValueError(
            f"trusted_proxies: {proxy} would let anyone claim any address; list only your proxies"
        )


class Settings(Record):
    """Holds a configuration and its files' contents, so that every worker gets the same."""

    config: RelayConfig
    certificate_and_key: tuple[bytes, bytes] | None
    certificates: dict[str, list[Certificate]]  # By the key that names their file.
    credential: str | None

    def __repr__(self) -> str:
        return "Settings(...)"

    def server_tls(self) -> ssl.SSLContext | None:
        return tls_context(*self.certificate_and_key) if self.certificate_and_key else None

    def gateway_tls(self) -> ssl.SSLContext | None:
        if (trusted := self.certificates.get("gateway_ca_file")) is None:
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(cadata=b"".join(each.der for each in trusted))
        return context

    def untimely(self, now: int) -> dict[bytes, str]:
        """Maps each certificate that is not valid now to a message that says so."""
        return {
            each.der: (
                f"{what} is not valid until {dates.rfc3339(each.starts)}"
                if now < each.starts
                else f"{what} expired at {dates.rfc3339(each.expires)}"
            )
            for what, each in self._named()
            if not each.starts <= now < each.expires
        }

    def warnings(self, now: int) -> list[str]:
        """Names the certificates that expire soon."""
        return [
            warning
            for what, each in self._named()
            if now < each.expires and (warning := dates.expiry_warning(what, each.expires, now))
        ]

    def _named(self) -> Iterator[tuple[str, Certificate]]:
        for key, held in self.certificates.items():
            yield from ((f"{key}: the certificate at line {each.line}", each) for each in held)

    def can_replace(self, old: "Settings") -> bool:
        """Says whether a reload can apply these. Sockets and workers are set up only once."""
        before, after = (
            (config.listen, config.metrics_listen, config.workers, config.tls is None)
            for config in (old.config, self.config)
        )
        return before == after


def load(path: Path) -> Settings:
    config = files.load_toml(path, RelayConfig)
    try:
        return resolve(config, path.parent)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def from_options(pairs: list[str], options: dict[str, Any]) -> Settings:
    if not pairs:
        raise ConfigError("give at least one --node NAME=URL, or --config FILE")
    nodes = {}
    for pair in pairs:
        name, equals, url = pair.partition("=")
        if not equals:
            raise ConfigError(
                "--node must be NAME=URL, like a=https://a.example/.well-known/ohttp-gateway"
            )
        if name in nodes:
            raise ConfigError(f"--node names {name!a} twice")
        nodes[name] = url
    try:
        return resolve(RelayConfig(version=1, nodes=nodes, **options))
    except ValueError as error:
        raise ConfigError(str(error)) from None


def resolve(config: RelayConfig, directory: Path = Path()) -> Settings:
    """Reads and checks the files that `config` names. Relative paths start at `directory`."""

    pair = credential = None
    held = {}
    if config.tls is not None:
        with _blaming("tls.certificate"):
            chain = files.read(directory / config.tls.certificate)
            held["tls.certificate"] = certificates.read(chain)
        with _blaming("tls.key"):
            pair = chain, files.read(directory / config.tls.key)
    if config.gateway_ca_file is not None:
        with _blaming("gateway_ca_file"):
            trusted = files.read(directory / config.gateway_ca_file)
            held["gateway_ca_file"] = certificates.read(trusted)
    if config.credential_file is not None:
        with _blaming("credential_file"):
            text = files.read(directory / config.credential_file).decode(errors="replace")
            credential, *more = credentials.read(text)
            if more:
                raise ConfigError("it must hold one word; only a gateway takes several")
    settings = Settings(config, pair, held, credential)
    with _blaming("tls"):
        settings.server_tls()
    with _blaming("gateway_ca_file"):
        try:
            settings.gateway_tls()
        except ssl.SSLError:
            raise ConfigError("one of its certificates is damaged") from None
    return settings


@contextmanager
def _blaming(key: str) -> Iterator[None]:
    try:
        yield
    except (ConfigError, ValueError) as error:
        raise ConfigError(f"{key}: {error}") from None
