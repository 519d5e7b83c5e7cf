"""`wavefill bench`."""
