"""`underseal inspect`: verifies saved evidence, or a live SecretVM, outside any service."""
