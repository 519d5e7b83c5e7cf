"""The vLLM plugin. `plugin.register` is its entry point."""
