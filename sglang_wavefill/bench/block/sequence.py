"""What the engines' stock sequences share: their form, their streams and their arguments."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sglang_wavefill.ops.block.params import HyperConnectionWeights, Weights

# A piece takes the inputs of `run_piece`, which it may overwrite, and returns its outputs.
Piece = Callable[..., Sequence[Tensor]]
Product = Callable[[Tensor], Tensor]


class Loaded(NamedTuple):
    """A piece's weights as an engine keeps them, which is how ours reads them, and its sequence."""

    weights: Weights
    stock: Piece


def side_by_side(products: Sequence[Product]) -> Piece:
    """Run the first product on the current stream and each other on its own, as the engines do."""
    first, *others = products

    def run(x: Tensor) -> list[Tensor]:
        main, streams, results = torch.cuda.current_stream(), _side_streams(len(others)), []
        for stream in streams:
            stream.wait_stream(main)
        results.append(first(x))
        for stream, product in zip(streams, others, strict=True):
            with torch.cuda.stream(stream):
                results.append(product(x))
        for stream in streams:
            main.wait_stream(stream)
        return results

    return run if others else lambda x: [first(x)]


@cache
def _side_streams(count: int) -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream() for _ in range(count)]


def connection_options(weights: HyperConnectionWeights) -> dict[str, Any]:
    """Return the weights under the names that both engines' hyper-connections give them."""
    return {
        "fn": weights.fn, "hc_scale": weights.scale, "hc_base": weights.base,
        "rms_eps": weights.rms_eps, "hc_pre_eps": weights.hc_eps, "hc_sinkhorn_eps": weights.hc_eps,
        "hc_post_mult_value": weights.post_gain, "sinkhorn_repeat": weights.iterations,
        "norm_weight": weights.norm_weight, "norm_eps": weights.norm_eps,
    }  # fmt: skip
