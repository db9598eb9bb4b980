"""Measuring one worker, and the file that keeps the result."""
