"""The `wavefill` command: one module for each subcommand."""
