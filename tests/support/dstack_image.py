"""The small files of a dstack OS image, and what `dstack-mr` would print for it."""

import json

import cbor2

from support.compose import digest
from underseal_core import schema
from underseal_core.workload.dstack.events import extend

# These three are of dstack 0.6.5, with the RTMR2 from a real VM's quote.
CMDLINE = (
    "console=ttyS0 init=/init panic=1 net.ifnames=0 biosdevname=0 mce=off oops=panic pci=noearly "
    "random.trust_cpu=y random.trust_bootloader=n tsc=reliable no-kvmclock systemd.gpt_auto=0 "
    "systemd.import_credentials=no "
    "dstack.rootfs_hash=c9092cf746155a85fa6e90737b55641684f3af7fc9d96026790ce3fab627f070 "
    "dstack.rootfs_size=605732864"
)
INITRD = (
    "c50a56afeddda17f5b0582e280bb2c7ebd836e795a1df294"
    "6806a3c2fc37fcb554874ea1a86a73e7566ffb6ed4a4aebe"
)
RTMR2 = (
    "3d9910a33a26a769c5146dea31bea0d2924a7746ad09e121"
    "dabe709eddd5c647716f4d89279e0e24d8dbb93f9cdb605b"
)

KERNEL, MRTD, OLD_MRTD, RTMR0 = (digest(part, "sha384") for part in "kmos")
_BOOT = (
    "Calling EFI Application from Boot Option",
    "\0\0\0\0",
    "Exit Boot Services Invocation",
    "Exit Boot Services Returned with Success",
)
RTMR1 = extend(map(bytes.fromhex, (KERNEL, *(digest(event, "sha384") for event in _BOOT))))
REGISTERS = {"mrtd": MRTD, "rtmr0": RTMR0, "rtmr1": RTMR1, "rtmr2": RTMR2}


def image_files(metadata=(), kernel=(), measurement=()):
    """Returns the image's hash, and its files by name. Each argument changes some fields."""
    image = {
        "cmdline": CMDLINE,
        "kernel_authenticode": bytes.fromhex(KERNEL),
        "kernel_header_normalized": True,
        "initrd_sha384": bytes.fromhex(INITRD),
    } | dict(kernel)
    mrtd = {"single_pass": bytes.fromhex(MRTD), "two_pass": bytes.fromhex(OLD_MRTD)}
    measured = {"version": 4, "image": image, "tdvf": {"ovmf": "pre202505", "mrtd": mrtd}}
    about = {"version": "0.6.5", "is_dev": False, "cmdline": image["cmdline"], "bios": "ovmf.fd"}
    return listed(
        {
            "metadata.json": json.dumps(about | dict(metadata)).encode(),
            "measurement.tdx.cbor": cbor2.dumps(measured | dict(measurement)),
        }
    )


def listed(files):
    sums = "".join(f"{schema.digest(data)}  {name}\n" for name, data in files.items())
    return digest(sums), files | {"sha256sum.txt": sums.encode()}


def unpack(folder):
    """Writes an image into a new folder, and returns its hash."""
    os_image_hash, files = image_files()
    folder.mkdir()
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return os_image_hash
