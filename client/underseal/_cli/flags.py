"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

ServiceFile = Annotated[
    Path, typer.Option("--service", metavar="FILE", help="The publisher's service file.")
]
Hold = Annotated[bool, typer.Option("--hold", help="Have streams held back until they are whole.")]
AllowSimulated = Annotated[
    bool, typer.Option("--allow-simulated", help="Accept simulated hardware off loopback.")
]
AllowSharedCache = Annotated[
    bool, typer.Option("--allow-shared-cache", help="Accept a prompt cache that users share.")
]
