"""One request, from its first leg to its last event: retries, relaying and resuming."""
