"""Registry rows for SecretVM images that do not exist."""

from hashlib import sha384
from typing import Literal

from underseal_core.schema import digest
from underseal_core.workload.secretvm.images import Image, OvmfSection, SnpImage, TdxImage

Cpu = Literal["tdx", "snp"]


def image(platform: Cpu, *, dev: bool = False, gpu: bool = False) -> Image:
    """Makes a registry row. As with real ones, a dev image differs only in its root file system."""
    kind = "dev" if dev else "prod"
    rootfs = digest(f"simulated {kind} root file system".encode())
    firmware = sha384(b"simulated firmware").hexdigest()
    if platform == "tdx":
        template = "simulated_gpu" if gpu else "simulated"
        return TdxImage(
            template_name=template,
            vm_type=kind,
            artifacts_ver="simulated",
            mrtd=firmware,
            rtmr0=sha384(template.encode()).hexdigest(),
            rtmr1=sha384(b"simulated kernel").hexdigest(),
            rtmr2=sha384(b"simulated initramfs").hexdigest(),
            rootfs_data=rootfs,
        )
    return SnpImage(
        vm_type=f"gpu_{kind}" if gpu else kind,
        artifacts_ver="simulated",
        kernel_hash=digest(b"simulated kernel"),
        initrd_hash=digest(b"simulated initramfs"),
        rootfs_hash=rootfs,
        ovmf_hash=firmware,
        sev_hashes_table_gpa=0x804C00,
        sev_es_reset_eip=0x80B004,
        ovmf_sections=(
            OvmfSection(0x800000, 0x2000, 1),
            OvmfSection(0x802000, 0x1000, 2),
            OvmfSection(0x803000, 0x1000, 3),
            OvmfSection(0x804000, 0x1000, 16),
        ),
        cmdline_extra="pci=realloc,nocrs" if gpu else "",
    )
