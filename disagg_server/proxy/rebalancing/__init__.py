"""How many workers each role wants, and the moves of workers between the roles.

Each serving process has a `Meter` for each pool. The one `Rebalancer` gives their reports to a
`Balance`, which estimates the demand and asks `plan` what to do. A `Mover` then does it. Only the
rebalancer and the mover do I/O, so `simulate` runs all the rest.
"""
