"""How each engine spells a hand-off. Nothing here does I/O."""
