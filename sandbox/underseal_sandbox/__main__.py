from underseal_net import command


def main() -> None:
    command.run("underseal_sandbox.cli", extra="sandbox")


if __name__ == "__main__":
    main()
