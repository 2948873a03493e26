"""Lays out what a Dockerfile copies. No package's script runs, and nothing of the host gets in."""

import shutil
import zipfile
from pathlib import Path

from images import inputs
from images.inputs import ROOT, Failed, run

_UNUSED = [
    "etc/ca-certificates",
    "etc/python3.11/sitecustomize.py",
    "usr/lib/python3.11/sitecustomize.py",
    "usr/lib/python3.11/test",
    "usr/lib/x86_64-linux-gnu/gconv",
    "usr/sbin",
    "usr/share/ca-certificates",
    "usr/share/gcc",
    "usr/share/gdb",
    "usr/share/lintian",
    "usr/share/man",
]
_FOR_OUTSIDERS = "node_file", "release_log", "monitor"  # In core, but no server runs them.
_SCRIPT = """\
#!/usr/bin/python3.11 -IB
from {package}.__main__ import main

if __name__ == "__main__":
    main()
"""


def prepare(component: str, context: Path, ours: Path, cache: Path) -> None:
    """Takes our packages from the compiled wheel, `ours`."""
    context.mkdir(parents=True)
    _system(context / "system", cache)
    own = Path(inputs.COMPONENTS[component][0]).name
    _write(context / own.replace("_", "-"), _SCRIPT.format(package=own), 0o755)
    for wheel in inputs.wheels(ROOT / component / "requirements.txt", cache):
        _unpack(wheel, context / "wheels")
    unused = _FOR_OUTSIDERS if component in ("gateway", "relay") else ()
    packages = {"underseal_core", "underseal_net"}
    packages.update(Path(package).name for package in inputs.COMPONENTS[component])
    with zipfile.ZipFile(ours) as archive:
        for name in archive.namelist():
            if (parts := name.split("/"))[0] in packages and not set(parts) & set(unused):
                archive.extract(name, context / "code")
    (context / "empty").mkdir()
    shutil.copyfile(ROOT / component / "Dockerfile", context / "Dockerfile")
    # Modes would otherwise follow the umask of the checkout and of this process.
    for path in context.rglob("*"):
        if not path.is_symlink():
            library = path.relative_to(context).parts[0] in ("code", "wheels")
            runs = path.is_dir() or (not library and path.stat().st_mode & 0o100)
            path.chmod(0o755 if runs else 0o644)


def _system(root: Path, cache: Path) -> None:
    for deb in inputs.debs(ROOT / inputs.DEBIAN_LOCK, cache):
        run("dpkg-deb", "--extract", deb, root)
        # Where vulnerability scanners look in an image without dpkg.
        name = run("dpkg-deb", "--field", deb, "Package").strip()
        _write(root / "var/lib/dpkg/status.d" / name, run("dpkg-deb", "--field", deb))
    (root / "lib64").symlink_to("usr/lib64")  # Programs look there for Debian 13's loader.
    authorities = sorted((root / "usr/share/ca-certificates/mozilla").iterdir())
    _write(root / "usr/lib/ssl/cert.pem", "\n".join(path.read_text() for path in authorities))
    _write(root / "etc/nsswitch.conf", "hosts: files dns\n")
    _write(
        root / "etc/passwd", "root:x:0:0::/:/nonexistent\nunderseal:x:65532:65532::/:/nonexistent\n"
    )
    _write(root / "etc/group", "root:x:0:\nunderseal:x:65532:\n")
    unused = [root / name for name in _UNUSED]
    unused += [path for path in root.glob("usr/share/doc/*/*") if path.name != "copyright"]
    for path in unused:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def _unpack(wheel: Path, into: Path) -> None:
    """Unpacks a wheel without pip, which would add its own version and the host's paths."""
    with zipfile.ZipFile(wheel) as archive:
        for name in archive.namelist():
            top = name.partition("/")[0]
            if not top.endswith(".data"):
                archive.extract(name, into)
            elif name.startswith((f"{top}/purelib/", f"{top}/platlib/")):
                raise Failed(f"{top}: code in a wheel's .data folder is not supported")


def _write(path: Path, text: str, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    path.chmod(mode)
