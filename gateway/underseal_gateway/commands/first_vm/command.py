"""`underseal-gateway first-vm` runs on the operator's own computer, once after each step.

The VM may forget everything at a boot, and may fail to start, so the record is kept outside it.
"""

import asyncio
import re
from pathlib import Path

from underseal_core.errors import ConfigError
from underseal_core.schema import from_json, to_json
from underseal_gateway.commands.first_vm import observe, report, steps
from underseal_gateway.commands.first_vm.observe import Addresses, Observation
from underseal_gateway.commands.first_vm.steps import Hosting, Step
from underseal_net.storage import files

REPORT = "report.txt"
_PUBLIC = 0o644


def first_vm(folder: Path, platform: str, image: str, host: str | None, gave_up: bool) -> bool:
    """Records the step that is due if `host` is given, and writes the report and the next file.

    Returns whether no test has failed.
    """
    if platform not in steps.PLATFORMS:
        raise ConfigError(f"--platform must be one of {', '.join(steps.PLATFORMS)}")
    if not re.fullmatch(r"[a-z0-9][\w./:-]*@sha256:[0-9a-f]{64}", image, re.ASCII):
        raise ConfigError("--image must be the gateway's image with its digest: NAME@sha256:HEX")
    if host is not None and not re.fullmatch(r"[A-Za-z0-9.-]+|\[[0-9A-Fa-f:]+\]", host):
        raise ConfigError("--host must be the VM's name or address alone, with no scheme or port")
    if gave_up and host is None:
        raise ConfigError("--no-answer needs --host")
    hosting = steps.PLATFORMS[platform]
    seen = _load(folder, platform, image)
    due = hosting.steps[len(seen) :]
    if host is not None and due:
        step = due.pop(0)
        found = asyncio.run(observe.observe(Addresses.of(hosting, host), step, seen, gave_up))
        seen[step] = Observation(1, platform, image, *found)
        files.write_atomically(_record(folder, step), to_json(seen[step]), _PUBLIC)
    if due:
        unconfined = Step.SECCOMP in seen and seen[Step.SECCOMP].probe is not None
        deployed = steps.file_for(hosting, due[0], image, unconfined)
        files.write_atomically(folder / steps.file_name(hosting, due[0]), deployed, _PUBLIC)

    rows = list(report.rows(hosting, seen))
    facts = {"platform": platform, "image": image, **report.facts(seen)}
    raw = facts.pop("quote", None)
    lines = ["Underseal: tests of a first VM", ""]
    lines += [f"{row.verdict:<9}{row.test:<18}{row.detail}" for row in rows]
    lines += ["", *(f"{name:<15}{value}" for name, value in facts.items())]
    if due:
        lines += ["", "Steps still to do:", *(_instruction(hosting, step) for step in due)]
    text = "\n".join(lines) + "\n"
    whole = text + (f"\n{'quote':<15}{raw}\n" if raw else "")
    files.write_atomically(folder / REPORT, whole.encode(), _PUBLIC)
    print(text)
    if due:
        print(f"Do step {due[0]}, then run this again with --host. The files are in {folder}.")
    else:
        print(f"Send {folder / REPORT} to the publisher, and delete the VM.")
    return all(row.verdict != "FAILED" for row in rows)


def _instruction(hosting: Hosting, step: Step) -> str:
    return f"  {step:<9}" + steps.INSTRUCTIONS[step].format(file=steps.file_name(hosting, step))


def _record(folder: Path, step: Step) -> Path:
    return folder / f"seen-{step}.json"


def _load(folder: Path, platform: str, image: str) -> dict[Step, Observation]:
    """Reads the records, up to the first step that has none."""
    seen = {}
    for step in steps.PLATFORMS[platform].steps:
        path = _record(folder, step)
        if not path.exists():
            break
        seen[step] = record = from_json(files.read(path), Observation, str(path))
        if (record.platform, record.image) != (platform, image):
            raise ConfigError(f"{path} is of another platform or image; use a new folder")
        if record.probe is None and step not in steps.MAY_NOT_START:
            raise ConfigError(f"{path} lacks the probe's answer; delete it and repeat the step")
    return seen
