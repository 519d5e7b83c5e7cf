"""One folder for each serving engine, with all that we know of it."""
