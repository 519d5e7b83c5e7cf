"""The indexer's logits, from which a sparse layer's top-k keys are chosen."""
