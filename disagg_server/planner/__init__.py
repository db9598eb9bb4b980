"""Answers about a cluster that is not running: replays of traces, profiles and plans."""
