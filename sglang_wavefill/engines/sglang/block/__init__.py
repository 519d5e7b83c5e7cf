"""Puts the fused block into SGLang's V4 model."""
