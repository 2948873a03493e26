"""The issuer's keys. The manifest says which are live; their private halves are files."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

from msgspec.structs import replace

from underseal_core.errors import ConfigError, StateError
from underseal_core.protocol import token_keys
from underseal_core.protocol.manifest import Manifest
from underseal_core.protocol.token_keys import CLOCK_SKEW, TokenKey, TokenKeys
from underseal_core.release_log.describe import when
from underseal_core.tokens import type2
from underseal_net.storage import files
from underseal_publisher.issuer.accounts import FILE, Accounts
from underseal_publisher.issuer.signer import BlindSigner, generate
from underseal_publisher.log.folder import PublicFolder
from underseal_publisher.log.publisher import Publisher

ENV_FOLDER = "UNDERSEAL_ISSUER_DIR"

Change = Callable[[Manifest], Manifest]


def folder(publisher: PublicFolder) -> Path:
    usual = publisher.directory / "private" / "issuer"
    path = Path(os.environ.get(ENV_FOLDER) or usual)
    readable = os.access(usual, os.R_OK)  # A confined issuer may not even enter `private`.
    if readable and path.resolve() != usual.resolve() and any(usual.iterdir()):
        raise ConfigError(
            f"{ENV_FOLDER} names {path}, but the issuer has keys or accounts in {usual}\n"
            f"hint: stop the issuer, and move that folder's files to {path}"
        )
    try:
        files.make_directory(path, 0o700)
    except OSError as error:
        raise StateError(f"cannot make {path}: {error.strerror}") from None
    return path


def accounts_of(publisher: PublicFolder) -> Accounts:
    """Opens the accounts. New ones in the wrong folder would bill nothing, and revoke nobody."""
    path = folder(publisher)
    unused = not (path / FILE).exists() and not any(path.glob("*.pem"))
    if unused and (publisher.log_directory / "checkpoint").exists() and publisher.token_keys():
        raise ConfigError(
            f"the log has token keys, but {path} holds neither them nor any account\n"
            f"hint: move the issuer's files there, or name their folder in {ENV_FOLDER}"
        )
    return Accounts(path)


def published(publisher: PublicFolder) -> TokenKeys:
    keys = publisher.token_keys()
    if keys is None:
        raise ConfigError("the manifest has no token key; `issuer rotate` publishes the first")
    return keys


def signer_of(publisher: PublicFolder, key: TokenKey) -> BlindSigner:
    path = _path(publisher, key)
    signer = BlindSigner(files.read(path))
    if type2.encode_key(signer.n) != key.spki:
        raise StateError(f"{path} is not the key that the manifest names")
    return signer


def missing(publisher: Publisher) -> list[Path]:
    """Returns the files of the newest manifest's keys that are not there."""
    return [path for key in _listed(publisher) if not (path := _path(publisher, key)).exists()]


def rotate(
    publisher: Publisher,
    now: int | None = None,
    publish: Callable[[Change], Manifest] | None = None,
) -> TokenKeys:
    """Publishes the first key, or the next one in place of the oldest."""
    now = int(time.time()) if now is None else now
    service = publisher.service()
    if service.issuer is None:
        raise ConfigError(
            f'{publisher.service_path} names no issuer; add issuer = "https://..." below its relay'
        )
    challenge = type2.encode_challenge(urlsplit(service.issuer).netloc.encode())
    touched: list[TokenKey] = []

    def change(manifest: Manifest) -> Manifest:
        old = manifest.tokens
        if old is None:
            touched.append(_new(publisher, now, ()))
            return replace(manifest, tokens=TokenKeys(challenge, tuple(touched)))
        if now < old.next_rotation:
            raise ConfigError(
                f"the newest token key cannot be replaced until {when(old.next_rotation)}"
            )
        # By then clients refuse every node that has not heard of the new key.
        in_force = now + service.log.max_age + CLOCK_SKEW
        new = TokenKeys(old.challenge, (_new(publisher, in_force, old.keys), old.keys[0]))
        touched.extend((*new.keys, *old.keys))
        token_keys.check_succession(old, new, now)
        return replace(manifest, tokens=new)

    try:
        (publish or publisher.update)(change)
    finally:
        # The entry may be in the log though no witness has cosigned it, or may have been refused.
        for key in set(touched) - set(_listed(publisher)):
            _path(publisher, key).unlink(missing_ok=True)
    return published(publisher)


def _listed(publisher: Publisher) -> tuple[TokenKey, ...]:
    tokens = publisher.manifest().tokens
    return tokens.keys if tokens else ()


def _new(publisher: Publisher, not_before: int, live: tuple[TokenKey, ...]) -> TokenKey:
    """Makes a key, and saves its private half before anyone can hear of it."""
    while True:
        pem = generate()
        spki = type2.encode_key(BlindSigner(pem).n)
        key = TokenKey(spki, not_before, live[0].serial + 1 if live else 0)
        # A request names its key by this byte alone.
        if all(key.id[-1] != other.id[-1] for other in live):
            files.write_atomically(_path(publisher, key), pem)
            return key


def _path(publisher: PublicFolder, key: TokenKey) -> Path:
    return folder(publisher) / f"{key.id.hex()}.pem"
