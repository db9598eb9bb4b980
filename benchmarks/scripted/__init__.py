"""Workers that answer at once from a script, and account for every hand-off."""
