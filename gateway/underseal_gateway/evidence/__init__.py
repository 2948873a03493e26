"""What a node shows to a client: its keys, quotes over them, and the log's proof."""
