"""A damaged entry in Triton's compile cache is named, and compiled again."""

from types import SimpleNamespace

import pytest

from sglang_wavefill.ops.common import compile_cache
from sglang_wavefill.ops.indexer.scorer import IndexerScorer
from sglang_wavefill.ops.indexer.spec import IndexerSpec
from tests.helpers import DEVICE, run_python, sparse_decoder
from tests.ops.dense.helpers import dense_decoder, gqa

START = """
import triton
from sglang_wavefill.ops.common.compile_cache import discard_damaged_entries
from sglang_wavefill.planner.devices import GPUS
from sglang_wavefill.ops.indexer.spec import IndexerSpec
from sglang_wavefill.ops.indexer.plan import plan_indexer
from sglang_wavefill.ops.dense.launch import KERNEL_NAMES as DENSE
from sglang_wavefill.ops.indexer.launch import KERNEL_NAMES as INDEXER
from sglang_wavefill.ops.sparse.launch import KERNEL_NAMES as SPARSE
from tests.ops.dense import compile_variants as dense
from tests.ops.dense.helpers import drafting, gqa
from tests.ops.indexer import compile_variants as indexer
from tests.ops.sparse import compile_variants as sparse

triton.runtime.driver.set_active(sparse.AbsentGpu(90))
discard_damaged_entries(DENSE + INDEXER + SPARSE)
gpu = GPUS["h100"]
print([len(kernel.asm["cubin"]) for kernel in {}])
discard_damaged_entries.__wrapped__(DENSE + INDEXER + SPARSE)
"""
SPARSE = "sparse.compile_only('mma8')"
OTHERS = """[
    dense.compile_only(gpu, gqa(8, 1, 16))[1][0],
    *dense.compile_only(gpu, drafting(gqa(8, 1, 16), 4))[1],
    indexer.compile_only(plan_indexer(gpu, IndexerSpec(16), 1)),
]"""


@pytest.mark.full
@pytest.mark.host_only
@pytest.mark.parametrize(
    ("kernels", "pattern", "count"),
    [
        (SPARSE, "attend_gluon.cubin", 1),
        (SPARSE, "attend_gluon.json", 1),
        (SPARSE, "__grp__attend_gluon.json", 1),
        (OTHERS, "*.cubin", 6),
    ],
    ids=["binary", "metadata", "index", "dense, wide, merges, schedule and indexer"],
)
def test_a_truncated_entry_is_named_and_rebuilt(kernels, pattern, count, tmp_path):
    def start():
        code = START.format(kernels)
        return run_python("-c", code, TRITON_INTERPRET=None, TRITON_CACHE_DIR=tmp_path)

    first = start()
    assert first.returncode == 0 and "damaged" not in first.stderr, first.stderr
    wholes = {path: path.read_bytes() for path in tmp_path.glob(f"*/{pattern}")}
    assert len(wholes) == count
    for path, whole in wholes.items():
        path.write_bytes(whole[:-40])
    second = start()
    assert second.stdout == first.stdout
    for path, whole in wholes.items():
        assert f"{path} is damaged" in second.stderr and len(path.read_bytes()) == len(whole)


STARTS = {
    "attend_portable": lambda: sparse_decoder(heads=2),
    "dense_portable": lambda: dense_decoder(gqa(4, 1, 64)),
    "score_gluon": lambda: IndexerScorer(IndexerSpec(16), DEVICE).check_every_plan(),
}


@pytest.mark.full
@pytest.mark.parametrize("kernel", STARTS)
def test_each_start_up_check_mends_the_cache(kernel, tmp_path, monkeypatch, caplog):
    index = tmp_path / "entry" / f"__grp__{kernel}.json"
    index.parent.mkdir()
    index.write_text('{"child_pa')
    # Triton itself keeps its own folder, or it would compile everything anew.
    knobs = SimpleNamespace(cache=SimpleNamespace(dir=tmp_path))
    monkeypatch.setattr(compile_cache, "triton", SimpleNamespace(knobs=knobs))
    compile_cache.discard_damaged_entries.cache_clear()
    STARTS[kernel]()
    assert f"{index} is damaged" in caplog.text and not index.exists()
