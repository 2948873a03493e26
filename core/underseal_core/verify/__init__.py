"""The ten checks that a node must pass before a prompt is sealed to it."""
