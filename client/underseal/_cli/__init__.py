"""The `underseal` command. It uses the SDK, and the SDK never imports it."""
