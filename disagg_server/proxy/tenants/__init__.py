"""Who is asking, what they may ask for, and how much.

`Keyring` turns a request's key into a `Caller`. `Quotas` admits it, and `Rules` edits its body.
What it used is counted in `telemetry/usage.py`, and its place in each queue is not decided here.
"""
