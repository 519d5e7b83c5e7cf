"""`wavefill plan`."""
