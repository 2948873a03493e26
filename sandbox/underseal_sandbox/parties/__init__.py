"""The parties that a sandbox runs, honest or not."""
