"""Rebuilds a logged release from its source commit, and compares it with the manifest."""

import argparse
import asyncio
import time
from collections.abc import Sequence
from pathlib import Path

from images import inputs
from images.inputs import ROOT, Failed
from underseal_core.errors import Error
from underseal_core.node_file.check import plan_of
from underseal_core.node_file.release import recompute
from underseal_core.protocol.manifest import Release
from underseal_core.protocol.service import LogTrust, Service
from underseal_core.release_log import entries
from underseal_core.tlog import tiles
from underseal_core.tlog.policy import Party
from underseal_core.verify.witnesses import policy_of, quorum
from underseal_core.workload import kind_of
from underseal_net.httpx_fetcher import HttpxFetcher
from underseal_net.monitor.rebuild import rebuilt
from underseal_net.monitor.registries import read_registries
from underseal_net.remote.log import LogReader, address_of
from underseal_net.storage import files


async def logged(trust: LogTrust, url: str | None, name: str) -> tuple[Release, bytes]:
    """Returns a release of the newest witnessed manifest, with its compose file."""
    policy = policy_of(trust)
    log = policy.logs[0]
    if not (url or log.url):
        raise Failed("the service file gives no address for the log; add LOG=URL")
    async with LogReader(address_of(Party(log.key, url or log.url)), HttpxFetcher()) as remote:
        note = await remote.checkpoint()
        checkpoint = policy.open_checkpoint(note)
        quorum(note, trust, int(time.time()))
        tree = await remote.tree(checkpoint, tiles.above(checkpoint.size - 1, checkpoint.size), {})
        bundle = tiles.last_bundle(checkpoint.size)
        entry = tree.entries(bundle.number, await remote.tile(bundle))[-1]
        parsed = entries.read(entry)
        releases = (parsed.manifest() if isinstance(parsed, entries.EntryV1) else parsed).releases
        for release in releases:
            if name in (release.name, release.compose_sha256):
                compose = await remote.get(f"compose/{release.compose_sha256}", files.MAX_FILE)
                return release, compose
    names = ", ".join(release.name for release in releases) or "none"
    raise Failed(f"the newest manifest has no release {name!a}; it has {names}")


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m images.reproduce", description=__doc__)
    parser.add_argument("--service", type=Path, required=True)
    parser.add_argument("--registry", type=Path, nargs="+", required=True)
    parser.add_argument("--release", required=True)
    parser.add_argument("--log")
    parser.add_argument("--cache", type=Path, default=inputs.CACHE)
    options = parser.parse_args(arguments)
    try:
        registry = read_registries(*options.registry)
        trust = files.load_toml(options.service, Service).log
        release, compose = asyncio.run(logged(trust, options.log, options.release))
        source = f"compose/{release.compose_sha256}"
        recompute(compose, source, registry, release)
        plan = plan_of(compose, source)
        print(f"ok: the compose file is {release.compose_sha256}, and passes the release checks")
        print("ok: its models follow from it, and its measurements from your registry", flush=True)
        digest = rebuilt(ROOT, release.source_commit, options.cache)
    except Error as error:
        raise Failed(str(error)) from None

    pinned = plan.gateway_image.partition("@")[2]
    if digest != pinned:
        raise Failed(
            f"commit {release.source_commit} builds the gateway {digest}, "
            f"but the release runs {pinned}"
        )
    print(f"ok: commit {release.source_commit} builds the gateway {digest}")
    for image in release.containers:
        if image != plan.gateway_image:
            print(f"not rebuilt: the model server {image}")
    print(f"not rebuilt: the firmware and the {kind_of(release).title} image")


if __name__ == "__main__":
    inputs.exit_on_failure(main)
