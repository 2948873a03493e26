"""What a SecretVM image and a compose file leave in a VM's measurements."""

import struct
from collections.abc import Iterator
from hashlib import sha256, sha384
from uuid import UUID

from underseal_core.workload.secretvm.images import SnpImage, TdxImage

MAX_VCPUS = 64

_PAGE = 4096
_NORMAL, _VMSA, _ZERO, _SECRETS, _CPUID = 1, 2, 3, 5, 6  # SNP page types.
_VMSA_GPA = 0xFFFFFFFFF000
_RESET_VECTOR = 0xFFFFFFF0

# OVMF's table of kernel hashes, and its entries.
_TABLE = UUID("9438d606-4f22-4cc9-b479-a793d411fd21").bytes_le
_CMDLINE = UUID("97d02dd8-bd20-4c94-aa78-e7714d36ab2a").bytes_le
_INITRD = UUID("44baf731-3a2f-4bd7-9af1-41e29169781d").bytes_le
_KERNEL = UUID("4de79437-abd2-427f-b835-d5b172d2045b").bytes_le


def rtmr3(image: TdxImage, compose_sha256: str, app_id: bytes = b"") -> str:
    """An app id selects the dstack scheme; without one the scheme is the plain one."""
    compose, rootfs = bytes.fromhex(compose_sha256), bytes.fromhex(image.rootfs_data)
    if app_id:
        events = {b"app-id": app_id, b"compose-hash": compose, b"os-image-hash": rootfs}
        values = [sha384(b"\x01\0\0\x08:%b:%b" % event).digest() for event in events.items()]
    else:
        values = [compose + bytes(16), rootfs + bytes(16)]
    register = bytes(48)
    for value in values:
        register = sha384(register + value).digest()
    return register.hex()


def launch_digests(image: SnpImage, compose_sha256: str) -> Iterator[str]:
    """The SEV-SNP launch digest with one vCPU, then with two, and so on."""
    state = bytes.fromhex(image.ovmf_hash)
    for section in image.ovmf_sections:
        match section.section_type:
            case 1 | 4:
                for gpa in range(section.gpa, section.gpa + section.size, _PAGE):
                    state = _add_page(state, _ZERO, gpa)
            case 2:
                state = _add_page(state, _SECRETS, section.gpa)
            case 3:
                state = _add_page(state, _CPUID, section.gpa)
            case 16:
                state = _add_page(state, _NORMAL, section.gpa, _hashes_page(image, compose_sha256))
    first, other = (sha384(_vmsa(eip)).digest() for eip in (_RESET_VECTOR, image.sev_es_reset_eip))
    for vcpu in range(MAX_VCPUS):
        state = _add_page(state, _VMSA, _VMSA_GPA, other if vcpu else first)
        yield state.hex()


def _add_page(state: bytes, page_type: int, gpa: int, contents: bytes = bytes(48)) -> bytes:
    return sha384(state + contents + struct.pack("<HB5xQ", 0x70, page_type, gpa)).digest()


def _hashes_page(image: SnpImage, compose_sha256: str) -> bytes:
    words = (
        "console=ttyS0 loglevel=7",
        image.cmdline_extra,
        f"docker_compose_hash={compose_sha256} rootfs_hash={image.rootfs_hash}",
    )
    entries = {
        _CMDLINE: sha256(" ".join(filter(None, words)).encode() + b"\0").digest(),
        _INITRD: bytes.fromhex(image.initrd_hash),
        _KERNEL: bytes.fromhex(image.kernel_hash),
    }
    table = struct.pack("<16sH", _TABLE, 168) + b"".join(
        struct.pack("<16sH32s", guid, 50, value) for guid, value in entries.items()
    )
    page = bytes(image.sev_hashes_table_gpa % _PAGE) + table
    return sha384(page.ljust(_PAGE, b"\0")).digest()


def _vmsa(eip: int) -> bytes:
    """The page of a vCPU's registers at reset, as QEMU sets them for the CPU model EPYC."""
    page = bytearray(_PAGE)
    # ES, CS, SS, DS, FS, GS, GDTR, LDTR, IDTR and TR.
    for index, attributes in enumerate(b"\x93\x9b\x93\x93\x93\x93\x00\x82\x00\x8b"):
        selector, base = (0xF000, eip & 0xFFFF0000) if index == 1 else (0, 0)
        struct.pack_into("<HHIQ", page, 16 * index, selector, attributes, 0xFFFF, base)
    registers = {
        0x0D0: 0x1000,  # EFER
        0x148: 0x40,  # CR4
        0x158: 0x10,  # CR0
        0x160: 0x400,  # DR7
        0x168: 0xFFFF0FF0,  # DR6
        0x170: 0x2,  # RFLAGS
        0x178: eip & 0xFFFF,  # RIP
        0x268: 0x0007040600070406,  # G_PAT
        0x310: 0x00800F12,  # RDX, the CPU's signature
        0x3B0: 0x1,  # SEV_FEATURES
        0x3E8: 0x1,  # XCR0
        0x408: 0x1F80,  # MXCSR
        0x410: 0x037F,  # X87_FCW
    }
    for offset, value in registers.items():
        struct.pack_into("<Q", page, offset, value)
    return bytes(page)
