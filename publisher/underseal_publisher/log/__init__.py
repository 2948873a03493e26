"""The release log: appending to it, having it cosigned, and serving it."""
