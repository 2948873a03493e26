"""The commands that write a node's measured file, and a registry of dstack images."""
