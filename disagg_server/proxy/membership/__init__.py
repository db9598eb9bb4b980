"""What a proxy does once, however many processes it has: membership, and reading KV events.

It only tells the serving processes what has changed. No request ever waits for it.
"""
