import io
import os
import sys

from underseal_net.process import command


def main() -> None:
    # Windows gives pipes and files an old code page, which lacks most of an answer's characters.
    if os.name == "nt" and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    with command.reporting_errors("all"):
        from underseal._cli.main import app

        # On Windows, Typer would put file names and variables' values into a prompt.
        app(windows_expand_args=False)


if __name__ == "__main__":
    main()
