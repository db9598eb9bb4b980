"""Each engine's hand-off protocol: how to build its requests and read its replies. No I/O here."""
