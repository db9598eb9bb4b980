"""Scripted workers, written from each engine's protocol. They share no code with the product."""
