"""What every engine's V4 layers give the fused block, and the tests that they are unchanged."""

import hashlib
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, Protocol

from torch import Tensor

from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.block.params import HyperConnectionWeights, ProjectionWeights, Weights
from sglang_wavefill.ops.block.spec import PieceSpec, ProjectionSpec, v4_pieces

LINEAR_METHODS = ("Fp8LinearMethod", "UnquantizedLinearMethod")
Stock = Callable[..., Sequence[Tensor]]
Swaps = Iterator[AbstractContextManager[Any]]


class Layers(Protocol):
    """The decoder layers that a rank holds."""

    specs: list[PieceSpec]
    """The whole model's pieces, so that the stages of a pipeline can agree on them."""

    def instances(self, spec: PieceSpec) -> Iterator[tuple[Weights, Stock]]:
        """Yield a piece's weights and its stock sequence, for each place where it runs.

        No such sequence has a collective, or touches a cache.
        """


def model_pieces(config: Any, ratios: Sequence[int], attention: Any) -> list[PieceSpec]:
    """Return a V4 model's pieces, for a rank that has this attention layer's share of the heads."""
    return v4_pieces(
        hidden=attention.hidden_size, q_rank=attention.q_lora_rank, o_rank=attention.o_lora_rank,
        heads=attention.n_local_heads, groups=attention.n_local_groups,
        index_heads=config.index_n_heads, ratios=ratios[: config.num_hidden_layers],
    )  # fmt: skip


def linear_weights(spec: ProjectionSpec, linears: dict[str, Any]) -> ProjectionWeights:
    """Return the engine's own tensors, so that an update of its weights is an update of ours."""
    fp8 = (linears[each.name] for each in spec.linears if each.fp8)
    scales: list[Any] = [getattr(linear, "weight_scale_inv", None) for linear in fp8]
    return ProjectionWeights(tuple(linears[each.name].weight for each in spec.linears), (*scales,))


def connection_weights(
    layer: Any, sublayer: str, norm: Any, post_gain: float
) -> HyperConnectionWeights:
    """Return the weights of the hyper-connection before a layer's `attn` or `ffn`."""
    fn, scale, base = (getattr(layer, f"hc_{sublayer}_{name}") for name in ("fn", "scale", "base"))
    return HyperConnectionWeights(
        fn, scale, base, norm.weight, layer.rms_norm_eps, layer.hc_eps, norm.variance_epsilon,
        post_gain, layer.hc_sinkhorn_iters,
    )  # fmt: skip


def joined_post_and_pre(kernel: Stock, weights: HyperConnectionWeights) -> Stock:
    """Bind an engine's `mhc_fused_post_pre` to these weights."""
    return lambda *inputs: kernel(
        *inputs, weights.fn, weights.scale, weights.base, weights.rms_eps, weights.hc_eps,
        weights.hc_eps, weights.post_gain, weights.iterations,
        norm_weight=weights.norm_weight.data, norm_eps=weights.norm_eps,
    )  # fmt: skip


def source_digest(*modules: ModuleType) -> str:
    sources = "".join(map(inspect.getsource, modules))
    return hashlib.sha256(sources.encode()).hexdigest()[:16]


def require_plain_linears(linears: dict[str, Any]) -> None:
    """Raise `Unsupported` for a linear layer that has an adapter, or another format of weights."""
    for name, linear in linears.items():
        if (method := type(getattr(linear, "quant_method", linear)).__name__) not in LINEAR_METHODS:
            raise Unsupported(f"{name} is a {method}")


def require_unpatched(parts: Iterable[Any], package: str, methods: Collection[str]) -> None:
    """Raise `Unsupported` unless each part is of `package`, with its own `methods` and no hook."""
    for part in parts:
        name, classes = type(part).__name__, type(part).__mro__
        if type(part).__module__.partition(".")[0] != package:
            raise Unsupported(f"{name} is not the engine's own class")
        if getattr(part, "_forward_hooks", None) or getattr(part, "_forward_pre_hooks", None):
            raise Unsupported(f"{name} has a forward hook")
        for method in methods:
            owner = next((each for each in classes if method in vars(each)), None)
            if owner and (method in vars(part) or not _is_defined_in(owner, method)):
                raise Unsupported(f"{name}.{method} has been patched")


def _is_defined_in(owner: type, method: str) -> bool:
    """Return whether a method's code is from its class's file. A wrapper can copy all but that."""
    code = getattr(vars(owner)[method], "__code__", None)
    return code is not None and code.co_filename == inspect.getfile(owner)
