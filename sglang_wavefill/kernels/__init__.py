"""Triton and Gluon kernels, with their launchers and PyTorch references. Nothing here plans."""
