"""Checks against software that we did not write, too heavy for CI."""
