"""Runs in the gateway's container: its own command, with simulated hardware mounted beside it."""

import sys
from pathlib import Path

HERE = Path(__file__).parent
sys.path.append(str(HERE))

from underseal_gateway import __main__  # noqa: E402
from underseal_gateway.evidence import attester  # noqa: E402
from underseal_net.remote.vendors import Vendors, VendorUrls  # noqa: E402
from underseal_net.upstream.fetcher import PoolFetcher  # noqa: E402
from underseal_sandbox.hardware import Factory, Vm, image  # noqa: E402

factory = Factory.from_bytes((HERE / "hardware.json").read_bytes())
vm = Vm(factory, "tdx", "chip", (HERE / "node.yaml").read_bytes(), image=image("tdx", gpu=True))
vendors = VendorUrls.under(sys.argv.pop())
attester.real_platform = lambda _: attester.Platform(
    vm, Vendors(PoolFetcher(), vendors), factory.roots
)
__main__.main()
