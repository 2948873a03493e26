"""What the device keeps on disk: the log's history, and tokens with their source."""
