from underseal_net.process import command


def main() -> None:
    command.run("underseal_relay.cli", extra="relay")


if __name__ == "__main__":
    main()
