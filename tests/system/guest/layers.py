"""Files to put on top of our images, so that compose files can run in a guest unchanged."""

import compileall
import json
import tarfile
from pathlib import Path
from py_compile import PycInvalidationMode

import underseal_sandbox

_COMMAND = b"""\
#!/usr/bin/python3.11 -IB
import runpy, sys
sys.argv.append("https://vendors.example")
runpy.run_path("/simulated/gateway.py")
"""
_AUTHORITIES = ("usr/lib/ssl/cert.pem", "usr/local/lib/python3.11/dist-packages/certifi/cacert.pem")


def simulation(factory, authority):
    """The files that give the gateway simulated hardware, and make it trust the tests' servers."""
    sandbox = Path(underseal_sandbox.__file__).parent
    return _files(sandbox, "*.py", "simulated/underseal_sandbox/") | {
        "usr/local/bin/underseal-gateway": _COMMAND,
        **dict.fromkeys(_AUTHORITIES, authority.cert_pem.bytes()),
        "simulated/gateway.py": (Path(__file__).parents[1] / "simulated_gateway.py").read_bytes(),
        "simulated/hardware.json": factory.to_bytes(),
    }


def bytecode(image, scratch):
    """The bytecode of an image's modules. Compiling them takes most of an emulated start."""
    for layer in json.loads((image / "manifest.json").read_bytes())["layers"]:
        with tarfile.open(image / layer["digest"].removeprefix("sha256:")) as tar:
            for member in tar:
                if member.isfile() and member.name.endswith(".py"):
                    (path := scratch / member.name).parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(tar.extractfile(member).read())
    unchecked = PycInvalidationMode.UNCHECKED_HASH
    compileall.compile_dir(scratch, quiet=2, invalidation_mode=unchecked)
    return _files(scratch, "*.pyc")


def _files(folder, pattern, prefix=""):
    return {f"{prefix}{p.relative_to(folder)}": p.read_bytes() for p in folder.rglob(pattern)}
