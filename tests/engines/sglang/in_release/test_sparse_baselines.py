"""The race hands each sparse stock kernel what SGLang's own model and backend hand it."""

import sys
from contextlib import nullcontext
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from unittest.mock import MagicMock

import pytest
import torch
from sglang.kernels.ops.attention import flash_mla_sm120
from sglang.srt import runtime_context
from sglang.srt.layers.attention import deepseek_v4_backend, dsa_backend

from sglang_wavefill import SparseCache
from sglang_wavefill.bench.indexer.baselines import BASELINES
from sglang_wavefill.bench.runner import OPS
from sglang_wavefill.bench.sparse import baselines
from sglang_wavefill.engines.common import sparse
from sglang_wavefill.ops.indexer.params import IndexerParams
from sglang_wavefill.ops.sparse.reference import Problem
from sglang_wavefill.ops.sparse.spec import SparseSpec, dsa_spec
from sglang_wavefill.race.sparse import SM120_VARIABLE, dsa_kernel
from tests.engines.stock_calls import Called, assert_same_call, handed, recorder
from tests.helpers import ints

from . import dsa_engine, engine, test_decode, test_v4_indexer, v4_model
from .sparse_engine import PAGE, TILELANG, spy, step_of

pytestmark = pytest.mark.usefixtures("stock_scores")
HEADS = v4_model.SMALL["num_attention_heads"]
hook_target = test_v4_indexer.hook_target


def install(patch, name, **attributes):
    module = ModuleType(name)
    vars(module).update(attributes)
    patch.setitem(sys.modules, name, module)


@pytest.fixture
def flashinfer(monkeypatch):
    install(monkeypatch, "flashinfer")
    install(monkeypatch, "flashinfer.mla", trtllm_batch_decode_with_kv_cache_mla=recorder())
    install(
        monkeypatch, "flashinfer.mla._sparse_mla_sm120", _DECODE_MAX_TOKENS=64,
        _DECODE_DSV4_DISPATCH={(HEADS, 128), (64, 128)},
        _sparse_mla_sm120_paged_attention=recorder(),
    )  # fmt: skip
    if capabilities := getattr(flash_mla_sm120, "_flashinfer_dsv4_decode_capabilities", None):
        capabilities.cache_clear()


@pytest.fixture
def flashmla(monkeypatch):
    """Releases before 0.5.23 have it in `sgl_kernel`, and later ones wrap a wheel of its own."""
    module = ModuleType("flash_mla")
    if find_spec(f"{OPS}.flash_mla_interface"):
        for name in ("flash_mla", "flash_mla.flash_mla_interface"):
            monkeypatch.setitem(sys.modules, name, MagicMock())
        module = import_module(f"{OPS}.flash_mla_interface")
    else:
        install(monkeypatch, "sgl_kernel")
        monkeypatch.setitem(sys.modules, "sgl_kernel.flash_mla", module)
    for name in ("flash_mla_with_kvcache", "flash_mla_sparse_fwd"):
        monkeypatch.setattr(module, name, recorder(getattr(module, name, None)), raising=False)
    monkeypatch.setattr(module, "get_mla_metadata", lambda **_: (None, None), raising=False)
    return module


def on_card(patch, major):
    patch.setattr(torch.cuda, "get_device_capability", lambda *_: (major, 0))
    patch.setattr(deepseek_v4_backend, "_is_sm120", major == 12, raising=False)
    override = getattr(runtime_context, "override_platform", lambda **_: nullcontext())
    return override(is_sm120=major == 12)


def heads_that_the_model_passes(folder, major, rows):
    """On a rank that shares its heads with others."""

    def stop(_, q, **__):
        raise Called(q.shape[1])

    with (
        v4_model.built_model(folder, compress_ratios=[0]) as rig,
        pytest.MonkeyPatch.context() as p,
    ):
        p.setattr(v4_model.Backend, "forward", stop)
        rig.model.model.layers[0].self_attn.attn_tp_size = 8
        with on_card(p, major):
            return handed(rig.step, rows, capturing=False)


@pytest.mark.parametrize(
    ("stock", "rows", "ratio"),
    [
        ("flashmla", 3, 4), ("flashinfer", 3, 4), ("flashinfer", 3, 0), ("flashinfer", 66, 128),
        ("sglang_triton", 3, 4), ("sglang_triton", 66, 0),
    ],
)  # fmt: skip
def test_v4(tmp_path, monkeypatch, flashinfer, flashmla, stock, rows, ratio):
    major = 9 if stock == "flashmla" else 12
    if stock == "sglang_triton":
        monkeypatch.setenv(SM120_VARIABLE, "triton")
        monkeypatch.setattr(flash_mla_sm120, "_sm120_default_backend", "triton")
        module = import_module(f"{OPS}.flash_mla_sm120_triton")
        kernel = recorder(module.flash_mla_sparse_decode_triton)
        monkeypatch.setattr(module, "flash_mla_sparse_decode_triton", kernel)
    copies = []
    monkeypatch.setattr(  # The interpreter would take minutes over the real copy.
        flash_mla_sm120, "_split_kv_pages_to_64",
        lambda pages, size, **_: copies.append(size) or pages,
    )  # fmt: skip
    padded = heads_that_the_model_passes(tmp_path, major, rows)

    step = test_decode.Step(engine.build(engine.make_runner(engine.server_args(tmp_path))), HEADS)
    metadata = step.backend.forward_metadata.core_attn_metadata
    step.backend._flash_mla_with_kvcache = flashmla.flash_mla_with_kvcache  # Bound only on CUDA.
    metadata.get_flashmla_metadata = lambda _: None
    caches = []
    for kind in dict.fromkeys((0, ratio)):
        lists = step.lists[kind] = [torch.cat([each] * (rows // 3)) for each in step.lists[kind]]
        vars(metadata).update(zip(test_decode.FIELDS[kind], lists, strict=True))
        pool = step.pool.layer_mapping[engine.RATIOS.index(ratio)].compress_kv_pool
        pool = pool if kind else step.pool.swa_kv_pool
        caches.append(SparseCache(pool.kv_buffer[0], pool.page_size, *lists))
    q, sinks = torch.randn(rows, padded, 512).bfloat16(), step.sinks[:padded]
    with on_card(monkeypatch, major):
        theirs = handed(step.forward, ratio, q=q, attn_sink=sinks)
        baseline = baselines.baseline_for(stock, SparseSpec(HEADS, 128))
        ours = handed(baseline(Problem(q[:, :HEADS], tuple(caches), sinks[:HEADS])), caches)
    assert_same_call(ours, theirs, ("topk_length", "extra_topk_length", "extra_indices"))
    assert copies == [caches[0].page_size] * 2 * (stock == "flashinfer")


@pytest.mark.parametrize(
    ("sub_backend", "fp8"),
    [
        ("flashinfer_sparse_mla", True), ("flashmla_kv", True), ("flashmla_sparse", False),
        ("fa3", False), ("tilelang", False),
    ],
)  # fmt: skip
def test_dsa(monkeypatch, flashinfer, flashmla, sub_backend, fp8):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    monkeypatch.setattr(dsa_engine.dsa_indexer, "get_rope_wrapper", lambda *_, **__: None)
    monkeypatch.setattr(dsa_backend, "concat_mla_absorb_q_general", lambda *q: torch.cat(q, 2))
    monkeypatch.setattr(dsa_backend, "transform_index_page_table_decode", dsa_engine.slots_of)
    sys.modules[TILELANG].tilelang_sparse_fwd = recorder()
    attention = import_module(f"{OPS}.flash_attention")
    fa3 = recorder(attention.flash_attn_with_kvcache)
    for module in (attention, dsa_backend):
        monkeypatch.setattr(module, "flash_attn_with_kvcache", fa3)
    # The engine lets only GLM-5 on a real sm120 card name FlashInfer.
    runner = dsa_engine.make_runner(
        sub_backend.replace("flashinfer_sparse_mla", "flashmla_kv"), fp8, flagged=False
    )
    step = dsa_engine.Step(runner, backend := dsa_engine.build(runner))
    backend.dsa_decode_impl, backend.workspace_buffer = sub_backend, torch.empty(1)
    width = 64 if sub_backend == "tilelang" else dsa_engine.TOP_K  # It pads narrower lists.
    chosen = torch.arange(width, dtype=torch.int32).repeat(3, 1)
    theirs = handed(step.attend, chosen)

    rows = step.pool.get_key_buffer(0).view(torch.uint8)
    cache = SparseCache(
        rows.view(len(rows) // PAGE, -1), PAGE, dsa_engine.slots_of(step.slots, chosen),
        ints(step.lengths).clamp(max=dsa_engine.TOP_K), "dsa",
    )  # fmt: skip
    spec = dsa_spec(dsa_engine.HEADS, dsa_engine.TOP_K, fp8)
    monkeypatch.setattr(baselines, "require_architecture", lambda *_: None)
    monkeypatch.setattr(baselines, "SM_SCALE", dsa_engine.SCALE)
    monkeypatch.setattr(baselines, "FLASHINFER_WORKSPACE_BYTES", 1)
    baseline = baselines.baseline_for(dsa_kernel(sub_backend, spec.layout), spec)
    ours = handed(baseline(Problem(torch.cat([step.q, step.q_rope], 2), (cache,), None)), [cache])
    ours.setdefault("d_v", 512 if "d_v" in theirs else None)  # That is FlashMLA's default.
    # The test's backend has no schedule, and the kit's model has a wider q than any real one.
    ignored = "tile_scheduler_metadata", "num_splits", "qk_nope_head_dim", "workspace_buffer"
    ignored += "kv_format", "cu_seqlens_k_new"  # The rows imply one, and no new keys use the other.
    assert_same_call(ours, theirs, ("indices", "block_tables", "seq_lens", "page_table"), ignored)


def test_the_indexer(tmp_path, monkeypatch, hook_target):
    stock = "tilelang" if hook_target == TILELANG else "deepgemm"
    vars(sys.modules[hook_target]).update(
        fp8_paged_mqa_logits=recorder(), tilelang_fp8_paged_mqa_logits=recorder(),
        set_pdl=MagicMock(), get_num_sms=MagicMock(), get_paged_mqa_logits_metadata=MagicMock(),
    )  # fmt: skip
    backend = engine.build(engine.make_runner(engine.server_args(tmp_path)))
    indexing = test_v4_indexer.decoding(backend)
    theirs = handed(indexing.run, step_of(3))
    pages, inputs = theirs[1].flatten(1), indexing.inputs
    step = IndexerParams(
        inputs.q, pages, inputs.weights[..., 0], ints(indexing.lengths), indexing.table
    )
    ours = handed(BASELINES["sglang"][stock](step), pages)
    assert_same_call(ours, theirs, same_values=(2, 3, 4), ignored=[5])


def test_a_server_races_what_it_would_run(flagged, monkeypatch, hook_target):
    opened = spy(monkeypatch, sparse, "open_tables")
    runner = engine.make_runner(flagged, drafts=3)
    engine.build(runner)
    (((races, *_), _),) = opened
    scoring = "tilelang" if hook_target == TILELANG else "deepgemm"
    assert [(race.spec.kind, race.stock) for race in races[:5]] == [
        *((kind, "flashmla") for kind in ("swa", "c4", "c128")),
        *[("indexer", scoring)] * 2,
    ]
    requests = runner.req_to_token_pool.size
    assert [race.batches[-1] for race in races[2:5]] == [3 * requests, 3 * requests, requests]
    assert races[0].window_page == runner.token_to_kv_pool.swa_kv_pool.page_size
