"""One folder for each operation, with its shape, plan, kernels, reference and start-up check."""
