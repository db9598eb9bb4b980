"""The engines, which compute tokens. `load.py` chooses one from a worker's flags."""
