"""The `inspect` command. It imports its work late, as every other command imports this."""

import json
import re
import time
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from underseal_core.errors import ConfigError, FormatError, NetworkError


def _file(name: str, help: str) -> object:
    return typer.Option(name, metavar="FILE", help=help)


def inspect(
    evidence: Annotated[
        str,
        typer.Argument(
            help="A TDX quote, an SEV-SNP report, dstack's answer to GetQuote, an NRAS response, "
            "or a SecretVM's https address."
        ),
    ],
    collateral: Annotated[
        list[Path] | None,
        _file(
            "--collateral",
            "Intel's collateral JSON; AMD's VCEK, chain or CRL; NVIDIA's JWKS. Repeat for each.",
        ),
    ] = None,
    compose: Annotated[
        Path | None,
        _file("--compose", "The compose file, or dstack's app-compose.json, that it should run."),
    ] = None,
    registry: Annotated[
        Path | None, _file("--registry", "SecretVM's tdx.csv or sev.json, for its --compose.")
    ] = None,
    app_id: Annotated[
        str, typer.Option(metavar="HEX", help="The VM's dstack app id, if it has one.")
    ] = "",
    policy: Annotated[
        Path | None, _file("--policy", "TOML with tdx_statuses and snp_floor.")
    ] = None,
    at: Annotated[
        str | None, typer.Option(metavar="RFC3339", help="Verify as of this time. Default: now.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Verify saved evidence offline, or attest a live SecretVM.

    Exit with 0 if the vendor's signature and all else given hold, 1 if a check fails, and 2 if
    input is unreadable or missing.
    """
    from underseal._cli.inspect import expected

    try:
        wanted = expected.load(compose, registry, app_id, policy)
        if re.match(r"(?i)https?://", evidence):
            if collateral or at is not None or app_id:
                raise ConfigError("--collateral, --app-id and --at are only for saved evidence")
            import asyncio

            from underseal._cli.inspect import live

            findings = asyncio.run(live.attest(evidence, wanted))
        else:
            from underseal._cli.inspect import reading, saved

            now = int(time.time()) if at is None else _parse_time(at)
            findings = saved.verify(reading.load(Path(evidence), collateral or []), wanted, now)
            if at is not None:
                findings.leave_out_the_clock()
    except (ConfigError, FormatError, NetworkError) as error:
        if as_json:
            typer.echo(json.dumps({"ok": False, "error": str(error)}, indent=2))
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(2) from None
    if as_json:
        typer.echo(json.dumps(findings.as_dict(), indent=2))
    else:
        findings.show()
    for missing in findings.missing:
        typer.echo(f"error: {missing}", err=True)
    raise typer.Exit(findings.exit_status)


def _parse_time(text: str) -> int:
    try:
        moment = datetime.fromisoformat(text.strip().upper())
    except ValueError:
        moment = None
    # Without an offset, the same command would give another verdict in another time zone.
    if moment is None or moment.tzinfo is None or not 1970 < moment.year < 9999:
        raise ConfigError("--at must be a time with its offset, such as 2026-07-01T00:00:00Z")
    return int(moment.timestamp())
