"""`scripts/interop agents`: agent frameworks and SDKs against /v1/responses and /v1/messages."""
