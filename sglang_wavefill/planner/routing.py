"""Whether a layer kind and batch goes to our kernels or stays on the stock ones."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from ..errors import Unsupported
from .devices import SM90, Gpu
from .layers import Layer

if TYPE_CHECKING:
    from .tables.shelf import Found, Shelf

UNMEASURED_STOCK_HEADS = 32
# Where no tuned table says: for up to so many heads, the batch up to which each layer kind keeps up
# with SGLang's default on an H100. A kind not named always does. The figures are in docs/data.
_SM90_WINS_UP_TO: dict[int, dict[str, int]] = {
    16: {},
    32: {"dsa_bf16": 112},
    64: {"swa": 136, "c128": 64, "dsa": 96, "dsa_bf16": 8},
    128: {"swa": 32, "c4": 16, "c128": 32, "dsa": 4, "dsa_bf16": 4},
}


@dataclass(frozen=True)
class Route:
    ours: bool
    reason: str

    @property
    def name(self) -> Literal["ours", "stock"]:
        return "ours" if self.ours else "stock"


FORCED = Route(True, "SGLANG_WAVEFILL_ROUTE=ours")
HOW_TO_FORCE = f"If `wavefill bench` shows a win, set {FORCED.reason}"


def is_measured(gpu: Gpu) -> bool:
    return gpu.architecture == SM90 and gpu.sms == 132


def tuned_route(tuned: "Found | None", batch: int) -> Route | None:
    """`None` if no stock kernel was raced."""
    if not tuned:
        return None
    entry = tuned.entry
    when = "when tuned" if entry.batch == batch else f"when tuned at batch {entry.batch}"
    if entry.use_stock:
        return Route(False, f"{entry.stock or 'stock'} was faster {when}")
    return Route(True, f"faster than {entry.stock} {when}") if entry.stock else None


def choose_route(
    gpu: Gpu, layer: Layer, batch: int, force_ours: bool = False, tuned: "Found | None" = None
) -> Route:
    if force_ours:
        return FORCED
    if route := tuned_route(tuned, batch):
        return route
    if not is_measured(gpu):
        if layer.heads >= UNMEASURED_STOCK_HEADS:
            return Route(False, f"unmeasured GPU, and {UNMEASURED_STOCK_HEADS} heads or more")
        return Route(True, f"unmeasured GPU, and under {UNMEASURED_STOCK_HEADS} heads")
    measured_heads = min(heads for heads in _SM90_WINS_UP_TO if heads >= layer.heads)
    bf16 = layer.layout == "dsa_bf16"
    kind, stock = ("dsa_bf16", "FlashAttention 3") if bf16 else (layer.kind, "FlashMLA")
    if batch > (limit := _SM90_WINS_UP_TO[measured_heads].get(kind, batch)):
        return Route(False, f"{stock} can be faster past batch {limit}")
    return Route(True, f"faster than {stock} on an H100")


def require_some_route(gpu: Gpu, layers: Iterable[Layer], force_ours: bool, shelf: "Shelf") -> None:
    """A server on which nothing would be ours keeps the stock backend."""
    routes = [
        choose_route(gpu, layer, batch, force_ours, shelf.find(layer, batch))
        for layer in layers
        for batch in (1, *shelf.by_batch)
    ]
    if not any(route.ours for route in routes):
        raise Unsupported(
            f"every layer is routed to stock on {gpu}: {routes[0].reason}. "
            f"`wavefill tune` races ours against it, and {FORCED.reason} insists on ours"
        )


def unmeasured_warning(gpu: Gpu, tunable: bool) -> str:
    advice = "Measure it with `wavefill tune`" if tunable else "Compare by `wavefill bench`"
    return f"{gpu} is unmeasured, so plans are estimates. {advice}"
