"""The sparse kernels: one in Gluon, and its portable twin in Triton."""
