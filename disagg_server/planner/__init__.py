"""Answers about a cluster that is not running: traces, and their replay on simulated time."""
