"""The release log, its witness and monitor, and the token issuer."""
