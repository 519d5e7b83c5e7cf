"""The kernel benchmark: timing, stock rivals, results and charts."""
