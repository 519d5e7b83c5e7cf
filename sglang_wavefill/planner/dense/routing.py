"""Whether a dense model's decode goes to our kernels or stays on the engine's default backend."""

from collections.abc import Iterable

from ...errors import Unsupported
from ..devices import Gpu
from ..routing import FORCED, HOW_TO_FORCE, Route, is_measured
from .layers import DenseLayer
from .tiling import tiling_for


def choose_dense_route(
    gpu: Gpu,
    layers: Iterable[DenseLayer],
    force_ours: bool = False,
    default_is_triton: bool = False,
) -> Route:
    """One choice for the whole model.

    Past one head tile, each further one reads and multiplies every key again, and kernels that take
    more heads at once are faster.
    """
    if force_ours:
        return FORCED
    widest = max(layers, key=lambda layer: layer.queries)
    heads = f"{widest.group} query heads to a KV head"
    heads += f", for each of {widest.tokens} draft tokens" * (widest.tokens > 1)
    if widest.queries <= tiling_for(widest, gpu.architecture).block_h:
        return Route(True, f"{'' if is_measured(gpu) else 'unmeasured GPU, and '}only {heads}")
    if default_is_triton:
        return Route(True, "faster than the Triton backend on an H100")
    if widest.tokens > 1:
        return Route(False, f"with {heads}, we would read each key more than once")
    return Route(False, f"with {heads}, FlashAttention 3 can be faster on an H100")


def require_dense_route(
    gpu: Gpu, layers: Iterable[DenseLayer], force_ours: bool, default_is_triton: bool
) -> Route:
    route = choose_dense_route(gpu, layers, force_ours, default_is_triton)
    if not route.ours:
        raise Unsupported(f"{route.reason}. {HOW_TO_FORCE}")
    return route
