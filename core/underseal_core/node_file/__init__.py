"""What a node's measured file must be. The publisher and outsiders share these rules."""
