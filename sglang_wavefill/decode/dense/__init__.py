"""GQA, MHA and MLA: the public functions, and the checked decoder that engines hold."""
