"""A stream whose worker is lost carries on from another.

`transcript` keeps what the client has had. `planner` finds the ways to go on from there,
`resumption` turns each into a request, and `flow` tries them in turn. `splice` checks the new leg's
stream, and makes it read as the rest of the old one.
"""
