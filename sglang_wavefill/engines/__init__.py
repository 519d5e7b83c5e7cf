"""Thin adapters from serving engines to `decode`."""
