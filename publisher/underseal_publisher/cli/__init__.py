"""The `underseal-publisher` command."""
