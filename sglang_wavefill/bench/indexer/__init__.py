"""The indexer's benchmark and tuner."""
