"""`underseal-publisher issuer`"""

import json
import time
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from underseal_core.dates import expiry_warning
from underseal_core.errors import ConfigError
from underseal_core.release_log.describe import free_of_charge, when
from underseal_net import server
from underseal_net.process.command import new_app
from underseal_net.server import certificates
from underseal_net.storage import files
from underseal_publisher.cli.changing import Changing, DryRun
from underseal_publisher.cli.console import HERE, Folder, MetricsListen, serve_until_stopped, warn
from underseal_publisher.issuer import keys
from underseal_publisher.issuer.accounts import Accounts
from underseal_publisher.issuer.server import issuing
from underseal_publisher.log.folder import PublicFolder
from underseal_publisher.log.publisher import Publisher

app = new_app("Issue Privacy Pass tokens to accounts. With no subcommand, serve.", serves=True)

Name = Annotated[str, typer.Argument(help="The account's name.")]
Quota = Annotated[int, typer.Option(metavar="N", help="How many tokens it may fetch.")]


@app.callback(invoke_without_command=True)
def serve(
    context: typer.Context,
    directory: Folder = HERE,
    listen: Annotated[str, typer.Option(metavar="HOST:PORT")] = "127.0.0.1:8092",
    tls_certificate: Annotated[Path | None, typer.Option(metavar="FILE", help="PEM.")] = None,
    tls_key: Annotated[Path | None, typer.Option(metavar="FILE", help="PEM.")] = None,
    metrics_listen: MetricsListen = None,
) -> None:
    if context.invoked_subcommand:
        if directory != HERE:
            raise ConfigError(f"--dir goes after `{context.invoked_subcommand}`")
        return
    tls = expires = None
    if tls_certificate and tls_key:
        chain = files.read(tls_certificate)
        tls = server.tls_context(chain, files.read(tls_key))
        expires = certificates.expiry(chain)
        if warning := expiry_warning(str(tls_certificate), expires, int(time.time())):
            warn(warning)
    elif tls_certificate or tls_key:
        raise ConfigError("--tls-certificate and --tls-key go together")
    serve_until_stopped(
        "the token issuer", issuing(PublicFolder(directory), listen, tls, metrics_listen, expires)
    )


@app.command()
def add(
    name: Name,
    quota: Quota,
    days: Annotated[
        int | None, typer.Option(metavar="N", help="Start the quota afresh every N days.")
    ] = None,
    directory: Folder = HERE,
) -> None:
    """Add an account and print its API key, which is not stored."""
    with _accounts(directory) as accounts:
        typer.echo(accounts.add(name, quota, days))


@app.command("list")
def list_accounts(directory: Folder = HERE) -> None:
    """List the accounts, with what is left of each quota."""
    with _accounts(directory) as accounts:
        for account in accounts.list(int(time.time())):
            days = "day" if account.days == 1 else f"{account.days} days"
            period = f", afresh every {days}" if account.days else ""
            revoked = ", revoked" if account.revoked else ""
            typer.echo(
                f"{account.name}\t{account.left:,} of {account.quota:,} left{period}{revoked}"
            )


@app.command()
def usage(
    directory: Folder = HERE,
    month: Annotated[
        datetime | None, typer.Option(formats=["%Y-%m"], metavar="YYYY-MM", help="Only this one.")
    ] = None,
) -> None:
    """Print as JSON how many tokens each account fetched on each day, in UTC."""
    with _accounts(directory) as accounts:
        listed, used = accounts.list(int(time.time())), accounts.usage()
    rows = []
    for account in listed:
        days = [
            {"date": day and day.isoformat(), "tokens": tokens}
            for day, tokens in used.get(account.name, {}).items()
            if month is None or (day and day.replace(day=1) == month.date())
        ]
        rows.append(account._asdict() | {"usage": days})
    typer.echo(json.dumps({"version": 1, "accounts": rows}, indent=2))


@app.command("set-quota")
def set_quota(name: Name, quota: Quota, directory: Folder = HERE) -> None:
    """Change an account's quota. What it has fetched still counts."""
    with _accounts(directory) as accounts:
        accounts.set_quota(name, quota)


@app.command()
def revoke(name: Name, directory: Folder = HERE) -> None:
    """Revoke an account's API key. Tokens that it already holds stay good."""
    with _accounts(directory) as accounts:
        accounts.revoke(name)


@app.command()
def rotate(directory: Folder = HERE, dry_run: DryRun = False) -> None:
    """Publish the first token key, or a new one in place of the oldest."""
    publisher = Publisher(directory)
    if (manifest := publisher.manifest()).tokens is None:
        for release in manifest.releases:  # Until now, `release` took no file with tokens.
            warn(free_of_charge(release))
    live = keys.rotate(publisher, publish=Changing(publisher, dry_run, force=False).publish)
    typer.echo(
        f"Token key {live.keys[0].id.hex()} is in force from {when(live.keys[0].not_before)}."
    )
    typer.echo(f"It can be replaced from {when(live.next_rotation)}.")


def _accounts(directory: Path) -> Accounts:
    return keys.accounts_of(PublicFolder(directory))
