"""Files and databases that must survive a crash."""
