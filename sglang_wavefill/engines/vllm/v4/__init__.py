"""The adapter for DeepSeek-V4."""
