"""SGLang's own attention test kit, with our kernels in place of its Triton backend's."""

import sys
import unittest
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from unittest.mock import MagicMock

import pytest
import torch

from . import dense_engine, engine

# isort: split
from sglang.srt.runtime_context import get_spec
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from sglang.test.kits.attention_unittest.attention_methods import dense_attention as dense
from sglang.test.kits.attention_unittest.attention_methods import mla_attention as mla

from sglang_wavefill.ops.dense import decoder

# In 0.5.17 the kit's graph runner imports this backend, which needs SGLang's binaries.
sys.modules.setdefault("sglang.srt.layers.attention.dual_chunk_flashattention_backend", MagicMock())
from sglang.test.kits.attention_unittest.runner_modes import (  # noqa: E402
    cuda_graph_decode_runner as graphs,
)
from sglang.test.kits.attention_unittest.runner_modes import (  # noqa: E402
    speculative_target_verify_runner as verifying,
)

ON_CPU = {"dtype": torch.float16, "device": "cpu"}


def decoding(cases):
    return [case for case in cases if case.forward_mode.is_decode()]


DENSE_CASES = decoding(dense.make_dense_cases("triton"))
MLA_CASES = decoding(mla.make_mla_cases("triton"))
# The kit lists its window cases as prefills. These are the same lengths, decoding.
WINDOW_CASES = [
    replace(case, forward_mode=engine.ForwardMode.DECODE, extend_lens=(), prefix_lens=lengths)
    for case in dense.make_swa_prefix_input_config_cases("triton")
    for lengths in (case.prefix_lens, (1, 17, 40))
]


class RerunningGraph:
    """Stands in for a CUDA graph. Its replay runs the layer again, and nothing else."""

    recording = None

    def replay(self):
        self.output.copy_(self.forward())


@contextmanager
def recording(graph, **_):
    RerunningGraph.recording = graph
    yield
    RerunningGraph.recording = None


def recorded(forward):
    def run(*arguments):
        output = forward(*arguments)
        if graph := RerunningGraph.recording:
            graph.output, graph.forward = output, lambda: forward(*arguments)
        return output

    return run


@pytest.fixture
def with_our_backend(monkeypatch):
    """Gives a function that takes the layer that the kit is going to build."""
    factory, launches, layers = engine.ATTENTION_BACKENDS["triton"], [], []

    def build(runner):
        runner.spec_algorithm = SpeculativeAlgorithm.NONE
        if drafts := get_spec().speculative_num_draft_tokens:
            dense_engine.speculating(runner, drafts)
        return factory(dense_engine.flag(runner, layers))

    def launch(*arguments, real=decoder.launch_dense, **options):
        launches.append(real(*arguments, **options))

    monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", "1")
    monkeypatch.setenv("SGLANG_WAVEFILL_SM_COUNT", "3")  # The interpreter runs CTAs one by one.
    monkeypatch.setitem(engine.ATTENTION_BACKENDS, "triton", build)
    monkeypatch.setattr(decoder, "launch_dense", launch)
    # Hold us to FlashAttention's window, and not to the Triton backend's shorter one.
    monkeypatch.setattr(dense, "_SWA_DECODE_MIN_SEQ_LEN_WINDOW", frozenset())
    monkeypatch.setattr(dense, "_SWA_DECODE_EXTEND_WINDOW", frozenset({"triton"}))
    stand_ins = {"CUDAGraph": RerunningGraph, "graph": recording, "stream": nullcontext}
    for name, stand_in in (
        stand_ins | {"Stream": MagicMock(), "current_stream": MagicMock()}
    ).items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    for name in ("run_dense_forward", "run_mla_forward"):
        monkeypatch.setattr(graphs, name, recorded(getattr(graphs, name)))
    with torch.no_grad():
        yield layers.append
    assert launches, "our kernel did not run"


def test_the_kit_has_cases():
    assert min(map(len, (DENSE_CASES, WINDOW_CASES, MLA_CASES))) >= 2


@pytest.mark.parametrize(
    "run", [dense.run_dense_attention_case, graphs.run_dense_cuda_graph_decode_case]
)
@pytest.mark.parametrize("case", DENSE_CASES + WINDOW_CASES, ids=lambda case: case.name)
def test_dense_and_window(case, run, with_our_backend):
    shape = case.num_heads, dense.DEFAULT_HEAD_DIM, 1.0, case.num_kv_heads, 0
    with_our_backend(engine.RadixAttention(*shape, sliding_window_size=case.sliding_window_size))
    run(unittest.TestCase(), case, **ON_CPU)


@pytest.mark.parametrize(("rank", "rope"), [(32, 0), (512, 64)])
@pytest.mark.parametrize("run", [mla.run_mla_attention_case, graphs.run_mla_cuda_graph_decode_case])
@pytest.mark.parametrize("case", MLA_CASES, ids=lambda case: case.name)
def test_mla(case, run, rank, rope, with_our_backend):
    with_our_backend(engine.RadixAttention(case.num_heads, rank + rope, 1.0, 1, 0, v_head_dim=rank))
    run(unittest.TestCase(), case, kv_lora_rank=rank, qk_rope_head_dim=rope, **ON_CPU)


def verify_case(case):
    changes = {"prefix_lens": (4, 15, 31), "extend_lens": (3, 3, 3)}
    return replace(case, forward_mode=engine.ForwardMode.TARGET_VERIFY, **changes)


@pytest.mark.parametrize(
    "run", [verifying.run_dense_spec_verify_case, verifying.run_dense_spec_verify_cuda_graph_case]
)
@pytest.mark.parametrize("case", [DENSE_CASES[-1], WINDOW_CASES[0]], ids=lambda case: case.name)
def test_dense_and_window_verify(case, run, with_our_backend):
    shape = case.num_heads, dense.DEFAULT_HEAD_DIM, 1.0, case.num_kv_heads, 0
    with_our_backend(engine.RadixAttention(*shape, sliding_window_size=case.sliding_window_size))
    run(unittest.TestCase(), verify_case(case), topk=1, **ON_CPU)


@pytest.mark.parametrize(
    "run", [verifying.run_mla_eagle_verify_case, verifying.run_mla_eagle_verify_cuda_graph_case]
)
def test_mla_verify(run, with_our_backend):
    case = verify_case(MLA_CASES[-1])
    with_our_backend(engine.RadixAttention(case.num_heads, 48, 1.0, 1, 0, v_head_dim=32))
    run(unittest.TestCase(), case, topk=1, kv_lora_rank=32, qk_rope_head_dim=16, **ON_CPU)


def test_stock_verifies_rightly_after_a_fallback_in_mid_step(
    with_our_backend, monkeypatch, wavefill_log
):
    case = verify_case(DENSE_CASES[0])
    shape = case.num_heads, dense.DEFAULT_HEAD_DIM, 1.0, case.num_kv_heads, 0
    with_our_backend(engine.RadixAttention(*shape))
    verifying.run_dense_spec_verify_case(unittest.TestCase(), case, topk=1, **ON_CPU)
    monkeypatch.delenv("SGLANG_WAVEFILL_STRICT")
    monkeypatch.setattr(decoder, "suits_gluon_kernel", lambda *_: False)
    verifying.run_dense_spec_verify_case(unittest.TestCase(), case, topk=1, **ON_CPU)
    assert "keeping stock" in wavefill_log()[-1]


def test_stock_is_right_after_a_fallback_in_mid_step(with_our_backend, monkeypatch, wavefill_log):
    case = DENSE_CASES[0]
    shape = case.num_heads, dense.DEFAULT_HEAD_DIM, 1.0, case.num_kv_heads, 0
    with_our_backend(engine.RadixAttention(*shape))
    dense.run_dense_attention_case(unittest.TestCase(), case, **ON_CPU)
    monkeypatch.delenv("SGLANG_WAVEFILL_STRICT")
    monkeypatch.setattr(decoder, "suits_gluon_kernel", lambda *_: False)  # After we have stored.
    dense.run_dense_attention_case(unittest.TestCase(), case, **ON_CPU)
    assert "keeping stock" in wavefill_log()[-1]
