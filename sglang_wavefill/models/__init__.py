"""A model's attention shapes, from a preset or its `config.json`."""
