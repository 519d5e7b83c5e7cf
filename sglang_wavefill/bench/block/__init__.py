"""The fused block's benchmark."""
