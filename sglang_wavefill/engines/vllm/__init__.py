"""All that we know of vLLM. `plugin.register` is its entry point."""
