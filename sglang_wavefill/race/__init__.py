"""The race at start: what a server asks to have timed, and the cache of the results."""
