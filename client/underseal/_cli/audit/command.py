"""The `audit` command. It imports its work late, as every other command imports this."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from underseal._cli import flags
from underseal._options import Options


@flags.taking(*flags.TRUST, flags.SHARED_CACHE)
def audit(
    service: flags.ServiceFile,
    options: Options,
    registry: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="Your own copy of the platform's boot images. Repeatable."),
    ] = None,
    rebuild: Annotated[
        Path | None,
        Option(metavar="CLONE", help="Rebuild each gateway image from this clone of the source."),
    ] = None,
    log: Annotated[
        str | None, Option(metavar="URL", help="The log, if the service file does not say.")
    ] = None,
    since: Annotated[
        int, Option(metavar="ENTRY", min=0, help="Pass over findings in earlier entries.")
    ] = 0,
    as_json: Annotated[bool, Option("--json", help="Print the report as JSON.")] = False,
    html: Annotated[Path | None, Option(metavar="FILE", help="Also write it as a page.")] = None,
    follow: Annotated[
        bool, Option("--follow", help="Audit again at random times, until one fails.")
    ] = False,
) -> None:
    """Check every node, the whole log and each release. Exit with 1 unless all of it passes."""
    from underseal._cli.audit.auditor import Auditor
    from underseal._cli.audit.run import run
    from underseal_net.monitor.registries import read_registries

    rows = read_registries(*registry) if registry else None
    auditor = Auditor(service, options, log, rows, since, rebuild)
    raise typer.Exit(0 if run(auditor, as_json=as_json, html=html, follow=follow) else 1)
