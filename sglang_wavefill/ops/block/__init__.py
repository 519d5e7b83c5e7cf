"""The fused block: the projections and hyper-connections around V4's attention."""
