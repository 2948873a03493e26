"""Runs in the gateway's container: its own command, on the simulated hardware beside this file.

The last argument is the origin of the simulated vendors.
"""

import ssl
import sys
from dataclasses import replace
from pathlib import Path
from urllib.request import urlopen

HERE = Path(__file__).parent
sys.path.append(str(HERE))

from underseal_gateway import __main__  # noqa: E402
from underseal_gateway.evidence import attester  # noqa: E402
from underseal_net.remote.vendors import Vendors, VendorUrls  # noqa: E402
from underseal_net.upstream.fetcher import PoolFetcher  # noqa: E402
from underseal_sandbox.hardware import Factory, Vm, image  # noqa: E402

urls, real_platform = VendorUrls.under(sys.argv.pop()), attester.real_platform


def simulated_platform(hardware):
    factory = Factory.from_bytes((HERE / "hardware.json").read_bytes())
    vendors = Vendors(PoolFetcher(), urls)
    if hardware.provider == "dstack":  # The hardware is behind the socket, so the provider is real.
        return replace(real_platform(hardware), vendors=vendors, roots=factory.roots)
    # The file that the VM measured pins this image, so the image cannot hold it.
    self_signed = ssl._create_unverified_context()
    with urlopen(f"{hardware.attest_url}/docker-compose", context=self_signed) as compose:
        vm = Vm(factory, "tdx", "chip", compose.read(), image=image("tdx", gpu=hardware.gpu))
    return attester.Platform(vm, vendors, factory.roots)


attester.real_platform = simulated_platform
__main__.main()
