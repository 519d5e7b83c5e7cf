"""Arithmetic that every operation shares, with no torch: devices, waves, overrides and routes."""
