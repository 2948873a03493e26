"""Runs the relay's or a gateway's own command, and then lists the modules that it loaded.

The gateway's chip is simulated, by code that needs no library beyond the gateway's own.
"""

import json
import sys
from importlib import import_module
from pathlib import Path

component = sys.argv.pop(1)
if component == "gateway":
    from underseal_gateway.evidence import attester
    from underseal_net.remote.vendors import Vendors, VendorUrls
    from underseal_net.upstream.fetcher import PoolFetcher
    from underseal_sandbox.hardware import Factory, Vm, image

    factory = Factory.from_bytes(Path("hardware.json").read_bytes())
    chip, vendors = sys.argv.pop(1), VendorUrls.under(sys.argv.pop(1))
    vm = Vm(factory, "tdx", chip, Path("node.yaml").read_bytes(), image=image("tdx", gpu=True))
    attester.real_platform = lambda _: attester.Platform(
        vm, Vendors(PoolFetcher(), vendors), factory.roots
    )

import_module(f"underseal_{component}.__main__").main()
loaded = {name: getattr(module, "__file__", None) for name, module in sys.modules.items()}
Path(f"{component}.modules").write_text(json.dumps(loaded))
