"""Reads a shell script without running it."""
