"""`proxy.local_prefill: auto`: which worker decodes a request, and where its prefill runs."""
