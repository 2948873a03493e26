"""The HTTP client with which a server calls the next one."""
