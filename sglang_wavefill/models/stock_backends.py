"""The backend that each engine chooses for a dense model, and the kernel that a backend runs.

`wavefill check` and `wavefill tune` ask here. A server races whichever kernel it really has.
"""

from sglang_wavefill.ops.dense.spec import WIDE_DIM, DenseSpec
from sglang_wavefill.planner.devices import SM90, Architecture

from .families import family_of

TRITON_ON_SM120 = ("gptoss", "llama4", "olmo2")  # In SGLang, others have FlashInfer there.
VLLM_TRITON = "vllm_triton"
VLLM_KERNELS = {"TRITON_ATTN": VLLM_TRITON, "TRITON_MLA": VLLM_TRITON, "FLASHMLA": "flashmla"}


def default_kernel(engine: str, model: str, spec: DenseSpec, e5m2: bool, sm: Architecture) -> str:
    """Return the kernel that an engine chooses. `model` is an architecture or a model type."""
    if engine == "sglang":
        return sglang_kernel(sglang_backend(model, spec.mla, e5m2, sm))
    return vllm_kernel(vllm_backend(model, spec, e5m2, sm), model, spec, sm)


def sglang_backend(
    model: str, mla: bool, e5m2: bool, sm: Architecture, named: str | None = None
) -> str:
    """Return the backend on which SGLang decodes, where the command may have `named` one."""
    if (family := family_of(model)).startswith("gemma4"):
        default = "triton"
    elif sm == SM90:
        default = "fa3"
    else:
        default = "triton" if mla or family in TRITON_ON_SM120 else "flashinfer"
    # FlashAttention 3 cannot read e5m2, so SGLang replaces it even if it was named.
    return "triton" if e5m2 and (named or default) == "fa3" else named or default


def sglang_kernel(backend: str) -> str:
    """Return the kernel of an SGLang backend, by the name that tuned tables give it."""
    return "sglang_triton" if backend == "triton" else backend


def vllm_backend(
    model: str, spec: DenseSpec, e5m2: bool, sm: Architecture, prefix_lm: bool = False
) -> str:
    """Return the backend that vLLM chooses. In a `prefix_lm`, an image's tokens see each other."""
    if spec.mla:
        return "TRITON_MLA" if sm != SM90 else "FLASHMLA" if spec.fp8 else "FLASH_ATTN_MLA"
    if sm == SM90:
        return "FLASHINFER" if e5m2 else "FLASH_ATTN"
    if prefix_lm or family_of(model).startswith("gemma4"):
        return "TRITON_ATTN"
    # FlashAttention 2 takes neither an FP8 cache nor sinks.
    return "FLASHINFER" if spec.fp8 or family_of(model) == "gptoss" else "FLASH_ATTN"


def vllm_kernel(backend: str, model: str, spec: DenseSpec, sm: Architecture) -> str:
    """Return the kernel of a vLLM backend, by the name that tuned tables give it."""
    if backend == "FLASHINFER":
        return "xqa" if spec.dim <= WIDE_DIM else "flashinfer"
    flash = "fa2" if sm != SM90 else "fa4" if family_of(model).startswith("gemma4") else "fa3"
    return VLLM_KERNELS.get(backend, flash)
