"""Poison requests: those that crash the worker that reads them.

`crashes` stops a request once two workers of a role have died under it. `isolation` keeps the
other requests of a dead worker from sharing that fate. `quarantine` refuses the same body later.
"""
