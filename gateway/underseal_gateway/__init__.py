"""The attested gateway: it learns what is asked, never by whom."""
