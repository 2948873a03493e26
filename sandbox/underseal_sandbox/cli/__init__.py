"""The `underseal-sandbox` command."""
