"""Decode over every listed key: GQA, MHA and MLA."""
