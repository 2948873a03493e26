"""Makes a server's TLS context, from a key that need never touch a disk."""

import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager

from underseal_core.errors import ConfigError
from underseal_net.server import certificates


def tls_context(
    certificate_pem: bytes, key_pem: bytes, *, resumable: bool = False
) -> ssl.SSLContext:
    """Resumes no session unless `resumable`, as that would link a device's addresses."""
    try:
        chain = certificates.as_pem(certificates.read(certificate_pem))
    except ConfigError as error:
        raise ConfigError(f"the TLS certificate cannot be used: {error}") from None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    # TLS 1.2 resumes by session id, which the `ssl` module cannot turn off.
    context.minimum_version = ssl.TLSVersion.TLSv1_2 if resumable else ssl.TLSVersion.TLSv1_3
    context.set_alpn_protocols(["http/1.1"])
    context.num_tickets = int(resumable)
    try:
        with _piped(chain) as certificate, _piped(key_pem) as key:
            # Given no password, OpenSSL would ask for one at the terminal.
            context.load_cert_chain(certificate, key, password=b"")
    except OSError:
        raise ConfigError(
            "the TLS certificate and key cannot be used: both must be PEM, the key must have no "
            "password, and it must belong to the first certificate"
        ) from None
    return context


@contextmanager
def _piped(data: bytes) -> Iterator[str]:
    """Gives `data` a path, by a pipe, since the `ssl` module reads keys from paths only."""
    reader, writer = os.pipe()
    try:
        os.set_blocking(writer, False)
        with os.fdopen(writer, "wb", buffering=0) as pipe:
            if pipe.write(data) != len(data):
                raise ConfigError("the TLS certificate or key is too large")
        yield f"/dev/fd/{reader}"
    finally:
        os.close(reader)
