"""The race of V4's or DSA's attention, and the stock kernels that it can be run against."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from sglang_wavefill.ops.sparse.spec import SparseSpec
from sglang_wavefill.planner.devices import SM90, Architecture

from .base import MAX_RACED_BATCH, EngineName, Race, graph_batches

MAX_RACED_ROWS = 1_024
# These are the stock kernels that we can call as an engine does, by cache layout.
# The first of each is the default on sm90.
RIVALS: dict[EngineName, dict[str, tuple[str, ...]]] = {
    "sglang": {
        "v4": ("flashmla", "flashinfer", "sglang_triton"),
        "dsa": ("flashmla", "flashinfer"),
        "dsa_bf16": ("fa3", "flashmla", "sglang_tilelang"),
    },
    "vllm": {
        "v4": ("flashmla", "vllm_flashinfer", "vllm_v41"),
        "dsa": ("flashmla", "flashinfer", "flashinfer_pow2"),
        "dsa_bf16": ("fa3",),
    },
}
WINDOW_PAGES: dict[EngineName, int] = {"sglang": 256, "vllm": 64}
V41_WINDOW_PAGE = 32  # This is vLLM's. SGLang's is as for V4.
SM120_VARIABLE = "SGLANG_SM120_FLASHMLA_BACKEND"
# These map SGLang's `--dsa-decode-backend` and vLLM's backend to a kernel, on the rows it is for.
_DSA_KERNELS = {
    ("fa3", "dsa_bf16"): "fa3",
    ("flashmla_sparse", "dsa_bf16"): "flashmla",
    ("tilelang", "dsa_bf16"): "sglang_tilelang",
    ("flashmla_kv", "dsa"): "flashmla",
    ("flashinfer_sparse_mla", "dsa"): "flashinfer",
    ("FLASH_ATTN_MLA_SPARSE", "dsa_bf16"): "fa3",
    ("FLASHMLA_SPARSE", "dsa"): "flashmla",
}


@dataclass(frozen=True, kw_only=True)
class SparseRace(Race):
    """Its batches count rows of `q`. It has none if we cannot call the stock kernel."""

    spec: SparseSpec
    tokens: int = 1
    """The rows of each request in a verify, which read nearly the same keys."""
    window_page: int
    """The tokens in a page of V4's window cache. On sm120, SGLang copies pages of over 64."""


def raced_rows(requests: int, tokens: int) -> int:
    """Return the rows of the largest step that is raced. Larger ones have no result."""
    return min(requests, MAX_RACED_BATCH, MAX_RACED_ROWS // tokens) * tokens


def sparse_races(
    specs: Iterable[SparseSpec], engine: EngineName, stock: str, requests: int, tokens: int = 1,
    window_page: int | None = None,
) -> list[SparseRace]:  # fmt: skip
    """Return the races of a server that decodes up to `requests`, with `tokens` rows for each."""
    batches = graph_batches(raced_rows(requests, tokens) // tokens, tokens)
    # A speculating server may also meet a step with fewer rows than one request's verify.
    rows = tuple(sorted({1, *(batch * tokens for batch in batches)}))
    return [
        SparseRace(
            spec=spec, engine=engine, stock=stock, tokens=tokens,
            batches=rows if stock in RIVALS[engine][spec.layout] else (),
            window_page=window_page or WINDOW_PAGES[engine],
        )
        for spec in dict.fromkeys(each.as_measured for each in specs)
    ]  # fmt: skip


def v4_kernel(engine: EngineName, sm: Architecture, environment: Mapping[str, str]) -> str:
    """Return the stock kernel on which an engine decodes V4."""
    if sm == SM90:
        return "flashmla"
    if engine == "vllm":
        return "vllm_flashinfer"  # It is SGLang's kernel, but with less padding and no page copy.
    chosen = environment.get(SM120_VARIABLE, "flashinfer")
    return {"flashinfer": "flashinfer", "triton": "sglang_triton"}.get(chosen, "sglang_torch")


def vllm_v41_kernel(sm: Architecture) -> str:
    """Return the stock kernel on which vLLM decodes V4.1. On sm90 it pads no heads."""
    return "vllm_v41" if sm == SM90 else "vllm_flashinfer"


def dsa_kernel(backend: str, layout: str, model_type: str = "") -> str:
    """Return the stock kernel of either engine's DSA backend, or else the backend's own name."""
    if backend == "FLASHINFER_MLA_SPARSE_SM120":  # It takes other models' scales for powers of 2.
        return "flashinfer" if model_type.startswith("glm") else "flashinfer_pow2"
    return _DSA_KERNELS.get((backend, layout), backend)
