"""Prefix-aware decode: finds the keys that requests share, so that each is read once."""
