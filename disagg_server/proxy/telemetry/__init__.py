"""Metrics, traces, timings and logs, all read from one `Record` for each request."""
