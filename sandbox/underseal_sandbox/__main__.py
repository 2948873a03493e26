from underseal_net.process import command


def main() -> None:
    command.run("underseal_sandbox.cli.main", extra="sandbox")


if __name__ == "__main__":
    main()
