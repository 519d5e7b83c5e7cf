"""Binds plans to kernels: variant choice, scratch, the start-up check and the public functions."""
