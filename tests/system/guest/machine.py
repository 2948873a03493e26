"""An emulated machine with a Docker engine. `make system` builds its parts."""

import io
import shlex
import socket
import subprocess
import tarfile
import time
from contextlib import ExitStack, suppress

from support.data import ROOT
from underseal_sandbox.ports import reserved

PARTS = ROOT / ".cache" / "guest"
ADDRESS = "10.0.2.15"
OUTSIDE = "10.0.2.100"  # Where each name under .example leads.
PATIENCE = 400  # Seconds, several times what the slowest step needs.

_SHELL = 7000
_ENDED = "The script ended with "
_EMULATOR = PARTS / "emulator"
BUSYBOX = _EMULATOR / "usr/bin/busybox"
_LIBRARIES = _EMULATOR / "usr/lib/x86_64-linux-gnu"
_DIAGNOSIS = """
tail -n 15 /var/log/docker.log /srv/*/up.log
timeout 30 docker ps --all
for name in $(timeout 30 docker ps --all --format '{{.Names}}'); do
    echo "==> $name <=="
    timeout 30 docker logs --tail 20 "$name"
done
"""


class CommandFailed(Exception):
    pass


class Guest:
    """Boots on entry and ends on exit. It reaches nothing but the given ports of our loopback.

    `outward` maps a port of OUTSIDE to one of ours. `port` leads to the guest's port 443.
    """

    def __init__(self, folder, outward):
        self.name = folder.name
        self._outward = outward
        self._disk, self._console = folder / "disk", folder / "console.log"

    def __enter__(self):
        with ExitStack() as stack:
            self.port, self._shell = (stack.enter_context(reserved()) for _ in range(2))
            stack.callback(self._disk.unlink, missing_ok=True)
            subprocess.run(["cp", "--sparse=always", PARTS / "disk", self._disk], check=True)
            self._power_on()
            stack.callback(self._power_off)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _power_on(self):
        network = ["user,id=net,restrict=on,ipv6=off"]
        for ours, its in ((self._shell, _SHELL), (self.port, 443)):
            network.append(f"hostfwd=tcp:127.0.0.1:{ours}-:{its}")
        for its, ours in self._outward.items():
            network.append(f"guestfwd=tcp:{OUTSIDE}:{its}-cmd:'{BUSYBOX}' nc 127.0.0.1 {ours}")
        kernel_options = "root=/dev/nvme0n1 rootwait rw init=/init console=ttyS0 quiet panic=-1"
        command = [
            *("setpriv", "--pdeathsig=KILL"),  # It also ends if the tests are killed.
            *(_LIBRARIES / "ld-linux-x86-64.so.2", "--library-path", _LIBRARIES),
            _EMULATOR / "usr/bin/qemu-system-x86_64",
            *("-L", _EMULATOR / "usr/share/qemu", "-L", _EMULATOR / "usr/share/seabios"),
            *("-machine", "q35,smm=off", "-accel", "tcg", "-cpu", "Westmere,+rdrand", "-m", "2G"),
            *("-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"),
            *("-serial", "stdio", "-kernel", PARTS / "kernel"),
            # The kernel's test of its timer fails at random on a busy host.
            *("-append", f"{kernel_options} oops=panic mitigations=off no_timer_check"),
            # The kernel has NVMe's driver built in, so it needs no initrd.
            *("-drive", f"if=none,id=disk,format=raw,cache=unsafe,file={self._disk}"),
            *("-device", "nvme,drive=disk,serial=disk"),
            *("-netdev", ",".join(network), "-device", "virtio-net-pci,netdev=net,romfile="),
        ]
        with self._console.open("wb") as console:
            self._qemu = subprocess.Popen(
                command,
                env={"PATH": "/usr/bin", "QEMU_MODULE_DIR": _LIBRARIES / "qemu"},
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
            )

    def _power_off(self):
        self._qemu.kill()
        self._qemu.wait()

    def reset(self):
        """Cuts the power and boots again. What was written so far is on the disk."""
        self.run("sync")
        self._power_off()
        self._power_on()

    def run(self, script, data=b""):
        """Runs a bash script as root, with `data` as its input, and returns all that it printed.

        After a boot, it first waits until Docker has started the containers that it means to.
        """
        self.wait("the boot", self._booted)
        return self._run(f"set -euo pipefail\n{script}", data)

    def _booted(self):
        return b"Docker is ready" in self._console.read_bytes()

    def _run(self, script, data=b""):
        # bash reads no further than the end of this line, so the script gets what follows.
        command = f"head -c {len(data)} | bash -c {shlex.quote(script)}"
        output, status = "", None
        with socket.create_connection(("127.0.0.1", self._shell), PATIENCE) as shell:
            shell.sendall(f"{command}; printf '\\n{_ENDED}%d\\n' $?; exit\n".encode() + data)
            with shell.makefile(encoding="utf-8", errors="replace") as reader:
                for line in reader:  # socat sometimes misses its child's end, and never hangs up.
                    if line.startswith(_ENDED):
                        status = int(line.removeprefix(_ENDED))
                        break
                    output += line
        if status != 0:
            raise CommandFailed(f"{script}\nended with {status}:\n{output}")
        return output.strip()

    def succeeds(self, script):
        with suppress(CommandFailed):
            self.run(script)
            return True
        return False

    def write(self, folder, files):
        """Writes files, given as names with their bytes, that every user can read."""
        self.run(f"mkdir -p {folder} && tar -xC {folder}", archive(files))

    def wait(self, what, condition):
        """Returns the first true value of `condition()`."""
        start = time.monotonic()
        while not (value := condition()):
            if self._qemu.poll() is not None:
                raise ChildProcessError(f"{self.name} stopped while we waited for {what}")
            if (waited := time.monotonic() - start) > PATIENCE:
                raise TimeoutError(f"{self.name}: waited in vain for {what}")
            time.sleep(min(0.5 + waited / 2, 3))  # Each question slows the guest's one processor.
        return value

    def diagnosis(self):
        """The last lines of the console, of Docker and of each container."""
        lines = self._console.read_text(errors="replace").splitlines()[-25:]
        if self._booted():
            try:
                lines.append(self._run(f"{_DIAGNOSIS}true"))
            except (OSError, CommandFailed) as error:
                lines.append(f"The guest's shell does not answer: {error}")
        return "\n".join(lines)


def archive(files):
    """A tar file of executable files. A name that ends in a slash is a folder open to all."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(data), 0o755
            if name.endswith("/"):
                member.type, member.mode = tarfile.DIRTYPE, 0o1777
            tar.addfile(member, io.BytesIO(data))
    return buffer.getvalue()
