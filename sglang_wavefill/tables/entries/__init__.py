"""The entries of a tuned table, with a module for each operation. Their fields are stored keys."""
