"""Reads an idle server's memory, compiles and status. It needs the `gauge` shim."""

import json
import os
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import psutil
from server import HTTP, Server, prompts

from sglang_wavefill.engines.sglang.http import SglangInfo

MIB = 1 << 20
# DeepGEMM, TileLang and SGLang's own JIT have no listener, but leave a folder for each kernel.
NVCC_CACHES = {
    "deep_gemm": ("SGLANG_DG_CACHE_DIR", "~/.cache/deep_gemm", "cache/kernel.*"),
    "tilelang": ("TILELANG_CACHE_DIR", "~/.tilelang/cache", "*/kernels/*"),
    "sglang_jit": ("TVM_FFI_CACHE_DIR", "~/.cache/tvm-ffi", "sgl_kernel_jit_*"),
}


@dataclass(frozen=True)
class Reading:
    memory_mib: dict[str, float]
    compiles: Counter[str]
    """The count of compiles so far, by kernel name."""
    multi_stream_calls: int
    overlap_scheduler: bool
    info: SglangInfo
    log_lines: int


def read_gauges(server: Server) -> Reading:
    # An idle scheduler still holds its last batch, so let that be the same one every time.
    server.generate(prompts(1, 8), 8)
    with HTTP.open(f"http://127.0.0.1:{server.port}/server_info", timeout=server.timeout) as reply:
        info = json.load(reply)
    gauges = info["internal_states"][0]["memory_usage"].get("gauges")
    if not gauges:
        raise server.failure("the gauge shim did not run")
    memory = {name: gauges[name] for name in ("allocated", "reserved", "scheduler_rss")}
    memory["http_rss"] = psutil.Process(server.processes[0].pid).memory_info().rss
    return Reading(
        memory_mib={name: round(size / MIB, 1) for name, size in memory.items()},
        compiles=Counter(gauges["compiles"]) + nvcc_compiles(),
        multi_stream_calls=gauges["multi_stream_calls"],
        overlap_scheduler=not info.get("disable_overlap_schedule"),
        info=SglangInfo.model_validate(info),
        log_lines=len(server.lines("")),
    )


def nvcc_compiles() -> Counter[str]:
    """Count the kernels that nvcc has built, for any process that shares the caches.

    None of our kernels is built this way.
    """
    return Counter(
        f"{library}.{_kernel_name(entry)}"
        for library, (variable, default, pattern) in NVCC_CACHES.items()
        for entry in Path(os.environ.get(variable, default)).expanduser().glob(pattern)
    )


def _kernel_name(entry: Path) -> str:
    source = entry / "device_kernel.cu"  # TileLang names its folders by a hash alone.
    if source.exists() and (declared := re.search(r"__global__ void (\w+)", source.read_text())):
        return declared[1]
    return re.sub(r"^(kernel\.|sgl_kernel_jit_)|[._][0-9a-f]{16}.*", "", entry.name)
