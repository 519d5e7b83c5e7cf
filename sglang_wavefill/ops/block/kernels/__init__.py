"""The fused block's kernels."""
