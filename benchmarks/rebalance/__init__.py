"""Rebalancing beside every fixed split of the same workers."""
