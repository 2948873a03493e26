"""What a node's compose file holds on any platform, and the tools that read one."""
