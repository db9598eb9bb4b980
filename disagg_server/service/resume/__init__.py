"""A stream whose worker is lost carries on from another.

`transcript` keeps what a leg has said, `resumption` makes the request that continues it, and
`splice` makes the new leg's stream read as the rest of the old one.
"""
