"""The adapter for models with DeepSeek Sparse Attention: DeepSeek-V3.2 and GLM-5."""
