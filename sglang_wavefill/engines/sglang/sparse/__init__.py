"""What the V4 and DSA adapters share."""
