"""The `underseal-relay` command."""

import sys
import time
from argparse import Namespace
from functools import partial
from pathlib import Path

from underseal_core.errors import ConfigError
from underseal_net.process import command


def main() -> None:
    about = "Relays Oblivious HTTP to a fixed set of gateways. It learns who asks, never what."
    parser = command.Parser("underseal-relay", description=about)
    parser.add_version()
    add = parser.add_argument
    node = "Relay /NAME to the gateway at URL. Repeatable."
    add("--node", action="append", default=[], metavar="NAME=URL", help=node)
    add("--listen", metavar="HOST:PORT", help="The default is 127.0.0.1:8080.")
    add("--workers", type=int, metavar="N", help="Processes on that port. The default is 1.")
    add("--config", type=Path, metavar="FILE", help="A TOML file, instead of the options above.")
    add("--check", action="store_true", help="Check the configuration, list the nodes and exit.")
    with command.reporting_errors(extra="relay"):
        _run(parser.parse_args())


def _run(options: Namespace) -> None:
    from underseal_net import server  # Imported here, where a missing extra is reported.
    from underseal_relay import config, relay, workers

    given = {key: v for key in ("listen", "workers") if (v := getattr(options, key)) is not None}
    if options.config is None:
        read = partial(config.from_options, options.node, given)
    elif options.node or given:
        raise ConfigError("--config replaces --node, --listen and --workers; put them in the file")
    else:
        read = partial(config.load, options.config)
    settings = read()
    now = int(time.time())
    untimely = list(settings.untimely(now).values())
    if options.check and untimely:
        raise ConfigError("; ".join(untimely))
    # One node's expired certificate must not keep the relay from serving the others.
    for warning in untimely + settings.warnings(now):
        print(f"warning: {warning}", file=sys.stderr)
    if options.check:
        for name, url in settings.config.nodes.items():
            print(f"/{name} -> {url}")
        if not settings.config.nodes:
            print("no nodes: every request will be refused")
    elif settings.config.workers == 1:
        server.run(relay.main(settings, read))
    else:
        workers.Supervisor(settings, read).run()


if __name__ == "__main__":
    main()
