"""One prompt from start to end: choose a verified node, seal, send and open."""
