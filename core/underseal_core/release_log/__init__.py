"""A log's entries as a whole: reading every version, their rules, and their changes in words."""
