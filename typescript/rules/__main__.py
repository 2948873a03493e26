"""Writes the generated files. With --check, only fails if they are stale."""

import sys

from rules import GENERATED, render, stale

if sys.argv[1:] == ["--check"]:
    names = stale()
    sys.exit(f"stale: {', '.join(names)}; run `make typescript-rules`" if names else 0)
texts = render()
for name in stale():
    if name in texts:
        (GENERATED / name).write_text(texts[name], "utf-8", newline="\n")
    else:
        (GENERATED / name).unlink()
