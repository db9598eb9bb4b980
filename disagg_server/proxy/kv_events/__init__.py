"""Reading the KV events that workers publish. `follow.py` is the way in."""
