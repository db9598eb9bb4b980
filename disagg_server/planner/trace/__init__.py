"""Request traces: Mooncake JSONL and Azure CSV, however they were saved."""
