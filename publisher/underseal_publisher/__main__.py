from underseal_net.process import command


def main() -> None:
    command.run("underseal_publisher.cli.main", extra="publisher")


if __name__ == "__main__":
    main()
