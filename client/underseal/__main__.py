from underseal_net.process import command


def main() -> None:
    command.run("underseal._cli.main", extra="all")


if __name__ == "__main__":
    main()
