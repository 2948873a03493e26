"""`underseal audit`: an outsider's whole check of a service."""
