"""The SGLang plugin. `plugin.register` is its entry point."""
