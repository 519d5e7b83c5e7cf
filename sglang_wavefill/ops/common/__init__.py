"""What the operations share: the balanced schedule, its merge, and checks."""
