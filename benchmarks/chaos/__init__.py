"""Real processes under load, while workers are killed, frozen and restarted."""
