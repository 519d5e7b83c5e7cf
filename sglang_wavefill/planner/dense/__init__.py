"""Plans for GQA, MHA and MLA layers, on the balanced schedule."""
