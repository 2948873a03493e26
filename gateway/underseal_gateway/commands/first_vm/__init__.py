"""The tests for a first real VM: a probe that runs in it, and a command that judges it."""
