"""What an operator may see of a node: its health, and metrics that tell of no one request."""
