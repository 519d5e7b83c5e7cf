"""Plain arithmetic, with no torch: devices, residency, waves, cost, routing and plans."""
