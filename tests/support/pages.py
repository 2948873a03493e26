"""The code blocks of the pages that a new user follows, and a reader who types them."""

import asyncio
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from support.data import ROOT

FENCE = re.compile(r"(?ms)^ *```(\w*)\n(.*?)^ *```$")
# The commands that run until they are stopped, with the test that each has started.
SERVERS = {
    "underseal-publisher serve": "curl -sf http://127.0.0.1:8090/checkpoint",
    "underseal-relay --config relay.toml": "curl -sf http://127.0.0.1:9464/healthz",
    "underseal-sandbox up --dir sandbox": "test -e sandbox/sandbox.json",
    "underseal proxy --service sandbox/service.toml": "curl -s http://127.0.0.1:8787/v1/models",
}


@dataclass(frozen=True)
class Block:
    page: str
    number: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page}: {self.text.splitlines()[0]}"


def blocks(root=ROOT):
    pages = [root / "README.md", root / "docs/sandbox.md", *sorted(root.glob("docs/guides/*.md"))]
    return [
        Block(page.stem, number, *found)
        for page in pages
        for number, found in enumerate(FENCE.findall(page.read_text()))
    ]


class Reader:
    """One role, with a folder and variables of its own."""

    def __init__(self, page, folder, placeholders, ran, root=ROOT):
        self.folder, self._placeholders, self._ran = folder, placeholders, ran
        self._blocks = [block for block in blocks(root) if block.page == page]
        self.variables = {}
        folder.mkdir()

    async def run(self, words, status=0, instead=None, last=False):
        """Runs the first or last block that has these words, and returns what it printed."""
        block = [block for block in self._blocks if words in block.text][-1 if last else 0]
        text = block.text
        for old, new in ((instead or {}) | self._placeholders).items():
            text = text.replace(old, new)
        if block.language == "python":
            (self.folder / "app.py").write_text(text)
            text = "pytest -q app.py" if "def test_" in text else "python app.py"
        printed = await self.shell("\n".join(map(_in_background, text.splitlines())), status)
        self._ran.add(block)
        return printed

    async def start(self, command):
        await self.shell(_in_background(command))

    async def shell(self, script, status=0):
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        environment = {"PATH": path, "HOME": str(self.folder), **self.variables}
        process = await asyncio.create_subprocess_exec(
            *("bash", "-euo", "pipefail", "-c", script),
            cwd=self.folder,
            env=environment,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        printed = (await process.communicate())[0].decode()
        print(f"{self.folder.name}$ {script}\n{printed}", flush=True)
        assert process.returncode == status
        return printed


def _in_background(line):
    command = line.partition(" #")[0].strip()
    if command not in SERVERS:
        return line
    name = command.split()[0]
    return (
        f"{command} > {name}.log 2>&1 & echo $! > {name}.pid\n"
        f"until {SERVERS[command]} > /dev/null; do\n"
        f"    kill -0 $! || {{ cat {name}.log; exit 1; }}; sleep 0.1\n"
        "done"
    )
