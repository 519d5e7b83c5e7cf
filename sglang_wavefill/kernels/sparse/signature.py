"""Arguments on which the sparse kernels are never specialised.

Triton would otherwise compile anew whenever a count became 1 or a multiple of 16. This way the
binary that the start-up check ran is the one that serves every batch, layer and page size.
A tuple's members cannot be exempted, so the kernels take these one by one and pack them again.
"""

_PER_CACHE = (
    "{}_slots",
    "{}_page_size",
    "{}_multiplier",
    "{}_shift",
    "{}_indices",
    "stride_{}_indices",
    "{}_width",
    "{}_lengths",
)

UNSPECIALISED = [
    *(name.format(cache) for cache in ("window", "extra") for name in _PER_CACHE),
    "sinks",
    *("heads", "rows", "table", "counters", "balanced", "one_launch"),
    *("whole", "nsplit", "tiles_per_split", "tile_keys", "bounds", "batch", "batch_bits", "parts"),
]
