"""The gateway's own command, on a simulated dstack agent.

The arguments are the agent's socket, the host's settings, the hardware and the vendors' origin.
"""

import sys
from pathlib import Path

from underseal_gateway import __main__
from underseal_gateway.evidence import attester
from underseal_gateway.evidence.providers import DstackAgent
from underseal_net.remote.vendors import Vendors, VendorUrls
from underseal_net.upstream.fetcher import PoolFetcher
from underseal_sandbox.hardware import Factory

socket, user_config, hardware, vendors = sys.argv[1:]
del sys.argv[1:]

attester.real_platform = lambda _: attester.Platform(
    DstackAgent(Path(socket)),
    Vendors(PoolFetcher(), VendorUrls.under(vendors)),
    Factory.from_bytes(Path(hardware).read_bytes()).roots,
    Path(user_config),
)
__main__.main()
