"""Where workers come from, other than the config's lists."""
