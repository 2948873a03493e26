"""A dstack OS image, as it is measured on a TDX machine of one shape."""

import re

from underseal_core.schema import Label, Record, Sha256, Sha384

# Earlier images let the host add partitions that the guest mounts, or lack a disk that is
# formatted at each boot, verity volumes, a fixed compose file name or the ACPI sandbox.
OLDEST = (0, 6, 4)


class DstackImage(Record, tag_field="platform", tag="dstack-tdx"):
    version: Label
    os_image_hash: Sha256  # What dstack publishes for that version. No register holds it.
    shape: Label  # For people: the processors, memory and devices that RTMR0 stands for.
    mrtd: Sha384
    rtmr0: Sha384
    rtmr1: Sha384
    rtmr2: Sha384


def is_recent(version: str) -> bool:
    """Whether this is a finished release, and no older than `OLDEST`."""
    numbers = re.fullmatch(r"([0-9]{1,9})\.([0-9]{1,9})\.([0-9]{1,9})", version)
    return numbers is not None and tuple(map(int, numbers.groups())) >= OLDEST


def describe(image: DstackImage) -> str:
    return f"{image.version} {image.shape}"
