"""All that we know of SGLang. `plugin.register` is its entry point."""
