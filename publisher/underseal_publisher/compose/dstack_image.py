"""Ties the registers that `dstack-mr` computed to a published production image of dstack.

No register holds an image's version, or says whether it admits logins. Its published hash covers
`sha256sum.txt`. That lists `metadata.json`, which says both, and `measurement.tdx.cbor`, from which
all but RTMR0 follow. RTMR0 stands for the VM's shape, and is taken from `dstack-mr`.
"""

from collections.abc import Callable
from hashlib import sha384
from typing import Literal, NamedTuple, TypeVar

import cbor2
import msgspec
from msgspec import Struct

from underseal_core.errors import ConfigError
from underseal_core.node_file.dstack.registry import TOO_OLD
from underseal_core.schema import Label, Sha384, digest, printable
from underseal_core.workload.dstack.events import extend
from underseal_core.workload.dstack.images import DstackImage, is_recent

T = TypeVar("T")

SUMS, METADATA, MEASUREMENT = "sha256sum.txt", "metadata.json", "measurement.tdx.cbor"
# Without these the guest mounts partitions, and takes credentials, that the host adds.
_HARDENED = "systemd.gpt_auto=0", "systemd.import_credentials=no"
# What the firmware measures into RTMR1 after the kernel.
_HANDOVER = (
    b"Calling EFI Application from Boot Option",
    bytes(4),
    b"Exit Boot Services Invocation",
    b"Exit Boot Services Returned with Success",
)


class _Metadata(Struct):
    version: Label
    is_dev: bool
    cmdline: str


class _Kernel(Struct):
    cmdline: str
    kernel_authenticode: bytes
    kernel_header_normalized: bool
    initrd_sha384: bytes


class _Mrtd(Struct):
    single_pass: bytes  # As QEMU adds the firmware's pages from version 9 on.
    two_pass: bytes


class _Firmware(Struct):
    mrtd: _Mrtd


class _Measurement(Struct):
    version: Literal[4]
    image: _Kernel
    tdvf: _Firmware


class _Registers(Struct):
    mrtd: Sha384
    rtmr0: Sha384
    rtmr1: Sha384
    rtmr2: Sha384


class OsImage(NamedTuple):
    version: str
    os_image_hash: str
    mrtds: tuple[str, str]
    rtmr1: str
    rtmr2: str

    def row(self, shape: str, measured: bytes, source: str) -> DstackImage:
        """Makes a row of what `dstack-mr measure --json` printed, if that was of this image."""
        found = _decoded(_json, measured, _Registers, source)
        allowed = {"mrtd": self.mrtds, "rtmr1": [self.rtmr1], "rtmr2": [self.rtmr2]}
        for register, values in allowed.items():
            if getattr(found, register) not in values:
                raise ConfigError(
                    f"{source}: its {register} is not that of dstack {self.version}; "
                    "run dstack-mr on this image's metadata.json"
                )
        try:
            msgspec.convert(shape, Label)
        except msgspec.ValidationError:
            reason = "its name becomes the shape's, so use 1 to 200 ASCII characters and no space"
            raise ConfigError(f"{source}: {reason}") from None
        registers = msgspec.structs.astuple(found)
        return DstackImage(self.version, self.os_image_hash, shape, *registers)


def checked(os_image_hash: str, read: Callable[[str], bytes]) -> OsImage:
    """Checks the image whose files `read` returns by name, or raises `ConfigError`."""
    if digest(sums := read(SUMS)) != os_image_hash:
        raise ConfigError(f"{SUMS} is not of the image with the hash {os_image_hash!a}")

    def listed(name: str) -> bytes:
        if f"{digest(data := read(name))}  {name}".encode() not in sums.splitlines():
            raise ConfigError(f"{name} is not the file that {SUMS} lists")
        return data

    metadata = _decoded(_json, listed(METADATA), _Metadata, METADATA)
    name = f"dstack {metadata.version}"
    if metadata.is_dev:
        raise ConfigError(f"this image of {name} is for development, and admits SSH logins")
    if not is_recent(metadata.version):
        raise ConfigError(f"{name} {TOO_OLD}")
    measurement = _decoded(cbor2.loads, listed(MEASUREMENT), _Measurement, MEASUREMENT)
    kernel, mrtd = measurement.image, measurement.tdvf.mrtd
    if kernel.cmdline != metadata.cmdline:
        raise ConfigError(f"{METADATA} and {MEASUREMENT} have different command lines")
    if not kernel.kernel_header_normalized:
        raise ConfigError(f"the kernel header of {name} is not normalized, so RTMR1 would vary")
    for option in _HARDENED:
        if option not in kernel.cmdline.split():
            raise ConfigError(f"{name} boots without {option}, so the host could add code")
    cmdline = sha384(f"{kernel.cmdline} initrd=initrd\0".encode("utf-16-le")).digest()
    return OsImage(
        metadata.version,
        os_image_hash,
        (mrtd.single_pass.hex(), mrtd.two_pass.hex()),
        extend([kernel.kernel_authenticode, *(sha384(each).digest() for each in _HANDOVER)]),
        extend([cmdline, kernel.initrd_sha384]),
    )


def _json(data: bytes) -> object:
    return msgspec.json.decode(data.decode("utf-8-sig"))


def _decoded(loads: Callable[[bytes], object], data: bytes, kind: type[T], source: str) -> T:
    try:
        return msgspec.convert(loads(data), kind)
    except (msgspec.MsgspecError, cbor2.CBORError, ValueError, RecursionError) as error:
        raise ConfigError(f"{source} is malformed: {printable(str(error)[:200])}") from None
