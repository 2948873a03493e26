from underseal_net.process import command


def main() -> None:
    command.run("underseal_gateway.cli", extra="gateway")


if __name__ == "__main__":
    main()
