"""The parts of V4's fused block that every engine shares."""
