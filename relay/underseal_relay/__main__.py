from underseal_net import command


def main() -> None:
    command.run("underseal_relay.cli", extra="relay")


if __name__ == "__main__":
    main()
