"""Metrics, traces, timings and logs, all read from one `RequestRecord` for each request."""
