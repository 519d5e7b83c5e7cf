"""The dense kernels: two in Gluon, and their portable twin in Triton."""
