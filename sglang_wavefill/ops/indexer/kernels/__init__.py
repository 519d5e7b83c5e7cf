"""The indexer's kernels: one in Gluon, and its portable twin in Triton."""
