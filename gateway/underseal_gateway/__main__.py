"""The `underseal-gateway` command. Each subcommand is imported only when it is asked for."""

import os
import sys
from pathlib import Path
from typing import get_args, get_type_hints

from underseal_core.errors import ConfigError
from underseal_core.protocol.gateway_config import ENV_CONFIG, GatewayConfig, HardwareConfig
from underseal_core.protocol.manifest import Server
from underseal_core.schema import from_toml
from underseal_net.process import command
from underseal_net.storage.files import load_toml

_DOCTOR = "Take a quote on this VM, verify it, print the hardware id and name any missing grant."
_CHECK = "Check that a folder holds exactly a model's weights."
_FIRST_VM = "On your own computer: lead through the tests of a first VM, and write their report."
_PROBE = "In a VM under test: tell anyone what this container sees. The files of first-vm run it."
_FETCH = "Fetch a model's weights. Succeeds only if the folder then holds exactly them."


def main() -> None:
    options = _parser().parse_args()
    with command.reporting_errors(extra="gateway"):
        if options.command == "fetch-weights":
            from underseal_gateway.commands.weights import fetch_weights

            source = options.server, options.url, options.sha256
            projector = options.projector_url, options.projector_sha256
            kept = options.into, options.name, options.files
            fetch_weights(*source, *kept, options.mark_boot, projector)
        elif options.command == "check-weights":
            from underseal_gateway.commands.weights import check_weights

            model = options.server, options.sha256
            check_weights(
                *model, options.folder, options.name, options.files, options.projector_sha256
            )
        elif options.command == "first-vm":
            from underseal_gateway.commands.first_vm.command import first_vm

            vm = options.platform, options.image, options.host, options.no_answer
            sys.exit(0 if first_vm(options.folder, *vm) else 1)
        elif options.command == "probe":
            from underseal_gateway.commands.first_vm import probe
            from underseal_net import server

            hardware = HardwareConfig(options.provider) if options.provider else None
            server.run(probe.serve(options.step, hardware))
        elif options.command == "doctor":
            from underseal_gateway.commands.doctor import doctor

            sys.exit(0 if doctor(_load_config(options.config)) else 1)
        else:
            from underseal_gateway.serve import serve
            from underseal_net import server

            server.run(serve(_load_config(options.config)))


def _parser() -> command.Parser:
    about = "The attested gateway. It runs inside a confidential machine."
    gateway = command.Parser("underseal-gateway", description=about)
    gateway.add_version()
    commands = gateway.add_subparsers(dest="command", title="commands", prog=gateway.prog)
    for parser in (gateway, commands.add_parser("doctor", help=_DOCTOR, description=_DOCTOR)):
        parser.add_argument(
            "--config", type=Path, metavar="FILE", help=f"Default: the text of {ENV_CONFIG}."
        )
    fetch = commands.add_parser("fetch-weights", help=_FETCH, description=_FETCH).add_argument
    check = commands.add_parser("check-weights", help=_CHECK, description=_CHECK).add_argument
    for add in (fetch, check):
        add("--server", required=True, choices=get_args(Server), help="The server that loads them.")
        add("--sha256", required=True, help="The model's weights_sha256.")
        add("--name", default="", help="For Ollama: the model, as model:tag.")
        add("--files", default="", help="For vLLM: the text of the listing.")
        add("--projector-sha256", default="", help="For llama.cpp: the digest of mmproj.gguf.")
    fetch("--projector-url", default="", help="Where that file is.")
    check("--folder", required=True, type=Path, help="Where they are.")
    fetch("--url", required=True, help="The GGUF file, the folder or the Ollama manifest.")
    fetch("--into", required=True, type=Path, help="A folder that holds nothing else.")
    fetch("--mark-boot", action="store_true", help="Then leave a file named after this boot.")

    add = commands.add_parser("first-vm", help=_FIRST_VM, description=_FIRST_VM).add_argument
    add("folder", type=Path, help="For the files to deploy, what was seen, and report.txt.")
    add("--platform", required=True, help="scrt-tdx, gcp-tdx, sev-snp or dstack-tdx.")
    add("--image", required=True, help="The gateway's image, with its digest.")
    add("--host", help="The VM's name or address. Give it once you have done the step that is due.")
    add("--no-answer", action="store_true", help="Record that this step's file did not start.")

    add = commands.add_parser("probe", help=_PROBE, description=_PROBE).add_argument
    add("--step", required=True, help="The name that it answers with.")
    providers = get_args(get_type_hints(HardwareConfig)["provider"])
    add("--provider", choices=providers, help="Take a quote this way, and verify it.")
    return gateway


def _load_config(path: Path | None) -> GatewayConfig:
    if path is not None:
        return load_toml(path, GatewayConfig)
    if text := os.environ.get(ENV_CONFIG):
        return from_toml(os.fsencode(text), GatewayConfig, ENV_CONFIG)
    raise ConfigError(f"give the configuration with --config FILE, or as {ENV_CONFIG}")


if __name__ == "__main__":
    main()
