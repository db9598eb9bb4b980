"""The client APIs that are served by translating to chat: OpenAI Responses and Anthropic Messages.

Each turns its request into one chat request, and the chat's answer into its own. So routing,
hand-offs, retries and resuming exist once. Nothing here does I/O.
"""
