"""Request traces: in Mooncake's, Bailian's or Azure's format, however they were saved."""
