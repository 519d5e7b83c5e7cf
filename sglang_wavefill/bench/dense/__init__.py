"""The benchmark of GQA, MHA and MLA decode."""
