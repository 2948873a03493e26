from underseal_net import command


def main() -> None:
    command.run("underseal.cli", extra="all")


if __name__ == "__main__":
    main()
