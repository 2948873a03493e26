"""The monitor, which checks a log from outside."""
