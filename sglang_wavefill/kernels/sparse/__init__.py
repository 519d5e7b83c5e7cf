"""Sparse decode: each request attends to listed slots of one or two packed caches."""
