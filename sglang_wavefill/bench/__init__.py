"""The kernel benchmarks and tuners: what they share, and a folder for each operation."""
