"""Tuned tables: the launches that `wavefill tune` found fastest on a card."""
