"""Running as a command or a server: start, stop, output and memory."""
