"""Underseal's own records and constants, as they travel or are stored."""
