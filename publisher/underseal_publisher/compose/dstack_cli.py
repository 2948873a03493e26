"""The `dstack-registry` command."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from underseal_core.node_file.dstack import registry
from underseal_net.storage import files


def dstack_registry(
    shapes: Annotated[
        list[Path], Argument(help="What `dstack-mr measure --json` printed for each VM shape.")
    ],
    image: Annotated[Path, Option(metavar="DIR", help="The unpacked OS image.")],
    os_image_hash: Annotated[str, Option(metavar="HEX", help="As dstack published it.")],
) -> None:
    """Check a dstack image and its measurements, and print a registry of them."""
    from underseal_publisher.compose import dstack_image  # No other command needs CBOR.

    checked = dstack_image.checked(os_image_hash.lower(), lambda name: files.read(image / name))
    rows = [
        checked.row(path.name.removesuffix(".json"), files.read(path), str(path)) for path in shapes
    ]
    sys.stdout.buffer.write(registry.dump(rows))
