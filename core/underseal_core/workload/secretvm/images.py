"""The rows of SecretVM's registries, each of which describes one boot image."""

import re
from typing import Annotated, Literal

from msgspec import Meta

from underseal_core.schema import Label, Record, Sha256, Sha384


class TdxImage(Record, tag_field="platform", tag="tdx"):
    """A row of SecretVM's TDX registry."""

    template_name: Label
    vm_type: Label
    artifacts_ver: Label
    mrtd: Sha384
    rtmr0: Sha384
    rtmr1: Sha384
    rtmr2: Sha384
    rootfs_data: Sha256


class OvmfSection(Record):
    gpa: Annotated[int, Meta(ge=0, lt=1 << 52)]
    size: Annotated[int, Meta(ge=0, le=1 << 24)]
    section_type: Literal[1, 2, 3, 4, 16]


class SnpImage(Record, tag_field="platform", tag="snp"):
    """An entry of SecretVM's SEV registry."""

    vm_type: Label
    artifacts_ver: Label
    kernel_hash: Sha256
    initrd_hash: Sha256
    rootfs_hash: Sha256
    ovmf_hash: Sha384
    sev_hashes_table_gpa: Annotated[int, Meta(ge=0, lt=1 << 52)]
    sev_es_reset_eip: Annotated[int, Meta(ge=0, lt=1 << 32)]
    ovmf_sections: Annotated[tuple[OvmfSection, ...], Meta(max_length=32)]
    cmdline_extra: str = ""


Image = TdxImage | SnpImage


def is_production(image: Image) -> bool:
    """Kinds are spelled `prod`, `prod-gcp` and `gpu_prod`; an unknown one is not production."""
    words = re.split(r"[-_]", image.vm_type)
    return "prod" in words and "dev" not in words


def describe(image: Image) -> str:
    template = f"{image.template_name}, " if isinstance(image, TdxImage) else ""
    return f"{template}{image.vm_type}, {image.artifacts_ver}"


def label(image: Image) -> str:
    """As `describe`, but with no comma, for use in a list."""
    size = f" {image.template_name}" if isinstance(image, TdxImage) else ""
    return f"{image.vm_type} {image.artifacts_ver}{size}"
