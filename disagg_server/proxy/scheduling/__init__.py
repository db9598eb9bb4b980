"""Decides when each request may start: by priority, fair share, and the room that workers have.

It does no I/O and takes a `Clock`, so `simulate` runs the same code.
"""
