"""V4's fused block in vLLM."""
