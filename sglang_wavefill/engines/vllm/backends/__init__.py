"""vLLM's attention backends, with our kernels in their decode."""
