from underseal_net import command


def main() -> None:
    command.run("underseal_publisher.cli", extra="publisher")


if __name__ == "__main__":
    main()
