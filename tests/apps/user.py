"""Someone with a new home folder and a small project, who types commands."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

from support.data import ROOT
from support.recipes import OPEN_SHELL

APPS = ROOT / ".cache/apps"
FILES = {"note.txt": "Now read clue.txt\n", "clue.txt": "The word is marmalade\n"}
ANSWER = "Found marmalade."
_PROGRAMS = {"sh": ("app.sh", "bash -e"), "js": ("app.mjs", "node"), "python": ("app.py", "python")}


class User:
    def __init__(self, folder):
        if [name for _, name in socket.if_nameindex()] != ["lo"]:
            raise RuntimeError("the apps call home, so they run only under `make apps`")
        self._folder, self.project = folder, folder / "project"
        for name in ("project", "home", "tmp"):
            (folder / name).mkdir()
        for name, text in FILES.items():
            (self.project / name).write_text(text)
        (folder / "node_modules").symlink_to(APPS / "js/node_modules")
        tools = [APPS / name / "bin" for name in ("frameworks", "js", "node", "aider")]
        self.variables = {
            "PATH": os.pathsep.join(map(str, [*tools, Path(sys.executable).parent, os.defpath])),
            "HOME": str(folder / "home"),
            "TMPDIR": str(folder / "tmp"),
            "PYTHONPATH": f"{ROOT / 'client'}{os.pathsep}{ROOT / 'core'}",
            "LANG": "C.UTF-8",
        }

    def type(self, commands, stdin=""):
        """Returns what they print on standard output."""
        done = subprocess.run(
            ["bash", "-ec", commands],
            cwd=self.project,
            env=self.variables,
            input=stdin,
            capture_output=True,
            text=True,
            timeout=280,
        )
        print(done.stdout, done.stderr)
        assert done.returncode == 0
        return done.stdout

    def save(self, recipe):
        """Commits the project, as coding apps expect, and returns the command for a recipe."""
        self.type("git init -q; git add .; git -c user.name=a -c user.email=a@a.test commit -qm a")
        name, program = _PROGRAMS[recipe.language]
        (self._folder / name).write_text(recipe.text)
        return f"{program} ../{name} < /dev/null\n"

    def follow(self, recipe, service, flags=""):
        shutil.copy(service, self.project / "service.toml")
        return self.type(OPEN_SHELL.replace(" -- ", f" {flags} -- "), self.save(recipe))
