"""The tuned kernel, in Gluon. It uses only `mma.sync` and `cp.async`, as sm120 must."""
