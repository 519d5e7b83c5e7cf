"""The tuned kernel, in Gluon: one loop over pieces, and two ways to do a tile's products."""
