"""Sparse decode for V4 and DSA: each request attends to listed slots of one or two caches."""
