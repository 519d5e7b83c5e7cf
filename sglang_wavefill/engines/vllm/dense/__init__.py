"""The adapter for GQA, MHA and MLA models."""
