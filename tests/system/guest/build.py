"""Unpacks the emulator and the guest's disk into a folder: `python build.py FOLDER`.

All of it is Debian 13's, since Debian 12 has no Compose 2 and its QEMU crashes guests at random.
apt works on lists of its own here, so the machine's sources and packages stay as they are.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from images.inputs import debian_13

PACKAGES = {
    "emulator": "qemu-system-x86 busybox-static",
    "caddy": "base-files caddy",
    "haproxy": "base-files haproxy",
    "root": """
        base-files base-passwd bash busybox-static coreutils cryptsetup-bin curl dash dnsmasq-base
        docker-cli docker-compose docker.io grep iproute2 iptables kmod libc-bin mount procps sed
        socat squashfs-tools tar tini util-linux
    """,
}
KERNEL = "linux-image-cloud-amd64"


def run(*command, cwd=None):
    return subprocess.check_output(command, cwd=cwd, text=True)


class Apt:
    def __init__(self, folder):
        self._folder = folder
        self._options = debian_13(folder)

    def unpack(self, packages, into):
        """Unpacks packages with all that they depend on. No package's script runs."""
        debs = self._folder / into.name
        debs.mkdir()
        options = [*self._options, f"--option=Dir::Cache::Archives={debs}", "--download-only"]
        run("apt-get", "-qq", *options, "install", *packages)
        _extract(debs, into)

    def unpack_kernel(self, into):
        """Unpacks the current kernel alone, without the tools that would make it an initrd."""
        needs = run("apt-cache", *self._options, "depends", "--important", KERNEL).split()
        (debs := self._folder / "kernel").mkdir()
        run("apt-get", "-qq", *self._options, "download", *needs[2::2], cwd=debs)
        _extract(debs, into)


def _extract(debs, into):
    for deb in sorted(debs.glob("*.deb")):
        run("dpkg-deb", "--extract", deb, into)
    for name in ("doc", "locale", "man"):
        shutil.rmtree(into / "usr/share" / name, ignore_errors=True)


def _configure(root):
    """Does what the packages' scripts would have done."""
    for name in ("passwd", "group"):
        shutil.copy(root / f"usr/share/base-passwd/{name}.master", root / "etc" / name)
    for name in ("iptables", "iptables-save", "iptables-restore"):
        (root / "usr/sbin" / name).symlink_to("xtables-nft-multi")
    shutil.rmtree(root / "var/run", ignore_errors=True)
    (root / "var/run").symlink_to("/run")
    # This kmod cannot read compressed modules.
    run("xz", "--decompress", *root.glob("usr/lib/modules/**/*.ko.xz"))
    (version,) = (path.name for path in root.glob("usr/lib/modules/*"))
    run("chroot", root, "/usr/sbin/depmod", version)
    shutil.copy(Path(__file__).with_name("init"), root)


def main(target):
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        apt, root = Apt(Path(scratch)), target / "root"
        for name, packages in PACKAGES.items():
            apt.unpack(packages.split(), target / name)
        apt.unpack_kernel(root)
    (kernel,) = root.glob("boot/vmlinuz-*")
    kernel.rename(target / "kernel")
    _configure(root)
    run("mkfs.ext4", "-q", "-E", "lazy_itable_init=0", "-d", root, target / "disk", "4G")
    shutil.rmtree(root)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
