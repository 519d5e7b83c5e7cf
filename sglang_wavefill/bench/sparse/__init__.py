"""The benchmark and tuner of V4's and DSA's attention."""
