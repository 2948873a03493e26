"""Serves the chat page against a sandbox. An argument names a fault for it."""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from underseal_sandbox import Sandbox

with Sandbox(nodes=2, delay=0.05, fault=next(iter(sys.argv[1:]), None)) as sandbox:
    command = ["node", str(Path(__file__).with_name("serve.mjs")), str(sandbox.service)]
    with suppress(KeyboardInterrupt):
        sys.exit(subprocess.call(command))
