"""Tokenizers and chat templates from the Hugging Face Hub, for the proxy and the worker."""
