"""SCRT Labs' SecretVM."""
