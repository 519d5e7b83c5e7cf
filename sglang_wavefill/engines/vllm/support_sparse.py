"""The modes in which we serve sparse models in vLLM. It imports neither torch nor vLLM."""

STOCK_INDEXER = "stock indexer (ours serves SGLang only)"
DSA_UNSERVED = "DSA is served in SGLang only"
