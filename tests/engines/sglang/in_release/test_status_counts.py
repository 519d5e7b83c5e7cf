"""Steps are counted through SGLang's own `forward`, capture and replay. Only the graph is fake."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch

from . import dense_engine as dense
from . import engine

# isort: split
from sglang.srt.layers.attention.triton_backend import TritonAttnBackend
from sglang.srt.model_executor import model_runner
from sglang.srt.model_executor.runner import decode_cuda_graph_runner
from sglang.srt.model_executor.runner_backend import full_cuda_graph_backend
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from sglang_wavefill.engines.common.counter import StepCounter, step_counter
from sglang_wavefill.engines.common.fallback import fall_back
from sglang_wavefill.engines.common.status import publisher
from sglang_wavefill.ops.dense import decoder
from sglang_wavefill.planner.plan import Route
from sglang_wavefill.settings import Settings
from sglang_wavefill.status import COUNTS_REPORT_S
from tests.ab.servers import wait_for
from tests.helpers import assert_matches

from .sparse_engine import spy
from .test_status import server_info

GraphRunner = decode_cuda_graph_runner.DecodeCudaGraphRunner
LENGTHS = 9, 5, 7
OURS = "ours", "", ""


@pytest.fixture(autouse=True)
def on_a_cpu(monkeypatch, no_dense_check):
    monkeypatch.setenv("SGLANG_WAVEFILL_SM_COUNT", "2")
    monkeypatch.setenv("SGLANG_WAVEFILL_ROUTE", "ours")
    vars(step_counter).update(vars(StepCounter()))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", mock.MagicMock)
    for form in ("", "_out_graph", "_in_graph"):
        monkeypatch.setattr(TritonAttnBackend, f"init_forward_metadata{form}", mock.Mock())
    # These are the runners' other duties, which need a whole server.
    for module, names in {
        model_runner: (
            "get_global_expert_distribution_recorder", "build_step_span_name", "profile_range",
            "forward_nvtx_range", "KvWeightVersionRecord", "get_global_dwdp_manager",
        ),
        decode_cuda_graph_runner: (
            "set_dp_buffer_len", "maybe_flashinfer_autotune_speculative_draft", "device_timer_ctx",
            "audit_verify_scratch_writers",
        ),
        full_cuda_graph_backend: ("_upload_cuda_graph", "get_parallel"),
    }.items():  # fmt: skip
        for name in names:
            monkeypatch.setattr(module, name, mock.MagicMock(), raising=False)


def with_methods(owner, *names, **fields):
    """A mock on which those of the named methods that this release has are the real ones."""
    stub = mock.MagicMock(**fields)
    for name in filter(partial(hasattr, owner), names):
        setattr(stub, name, partial(getattr(owner, name), stub))
    return stub


class Server:
    """A model of attention layers alone, under SGLang's model runner and graph runner."""

    def __init__(self, layers=None, drafts=0):
        self.kit = dense.make_runner(layers, dense.mha_pool())
        self.drafts, self.attends = drafts, False
        self.backend = dense.build(dense.speculating(self.kit, drafts) if drafts else self.kit)
        self.runner = with_methods(
            model_runner.ModelRunner, "forward", "_forward_raw", is_draft_worker=False,
            spec_algorithm=SpeculativeAlgorithm["EAGLE" if drafts else "NONE"], device="cuda",
            canary_manager=None, enable_elastic_ep=False, prefill_cuda_graph_runner=None,
            msprobe_debugger=None,
        )  # fmt: skip
        self.runner.pp_group.is_last_rank = False
        self.runner.server_args.debug_cuda_graph = False
        self.runner.eager_runner.execute = self._run_eagerly
        self.graphs = self.runner.decode_cuda_graph_runner = with_methods(
            GraphRunner, "capture_one_shape", "execute", "_make_graph_key", "_capture_graph_size",
            "_init_capture_attn_metadata", model_runner=self.runner, ragged_verify_mode=False,
            pp_size=1, captured_req_width=drafts or 1, is_dllm=False, enable_pdmux=False,
            _with_logits_variant=lambda key, _: key, _process_output_after_replay=lambda o, _: o,
            model_context=nullcontext, enable_profile_cuda_graph=False, load_batch=self._pad,
        )  # fmt: skip
        self.graphs.can_run_graph = lambda batch: batch.batch_size <= max(self.sizes, default=0)
        self.graphs.backend = full_cuda_graph_backend.FullCudaGraphBackend(self.graphs)
        self.sizes = []

    def batch(self, requests, mode=None, **fields):
        lengths, padding = LENGTHS[:requests], max(requests - len(LENGTHS), 0)
        if self.drafts and not mode:
            batch = dense.verify_batch(self.kit, lengths, self.drafts, padding)
        else:
            batch = dense.decode_batch(self.kit, lengths, padding)
            batch.forward_mode = engine.ForwardMode[mode or "DECODE"]
        vars(batch).update(fields)
        return dense.whole(batch)

    def capture(self, *sizes):
        for size in sizes:
            batch = self.batch(size, dp_padding_mode=mock.Mock())
            self.graphs.capture_prepare.return_value = batch, self.backend, None
            self.graphs.capture_one_shape(size, lambda _ids, _at, batch, **_: self._model(batch))
            self.sizes.append(size)

    def step(self, *args, **options):
        self.runner.forward(self.batch(*args, **options))

    def _pad(self, batch, _proxy):
        size = min(size for size in self.sizes if size >= batch.batch_size)
        self.graphs._replay_graph_key = self.graphs._make_graph_key(size)

    def _run_eagerly(self, batch, **_):
        if not (batch.forward_mode.is_extend() and batch.extend_seq_lens_cpu):
            self.backend.init_forward_metadata(batch)
            self._model(batch)

    def _model(self, batch):
        for layer in self.kit.model if self.attends else ():  # The interpreter is slow.
            history = dense.History(self.kit, layer, batch.seq_lens.tolist())
            assert_matches(
                self.backend.forward(*history.inputs(), layer, batch), history.attention()
            )
        return decode_cuda_graph_runner.PPProxyTensors({})


def counted():
    (rank,) = server_info().ranks
    return {(c.route, c.reason, c.detail): (c.steps, c.tokens) for c in rank.steps}


def route_to_stock(monkeypatch, is_slower):
    real = decoder.plan_dense

    def plan_dense(gpu, spec, batch, *args, **options):
        plan = real(gpu, spec, batch, *args, **options)
        return replace(plan, route=Route(False, "slower")) if is_slower(spec, batch) else plan

    monkeypatch.setattr(decoder, "plan_dense", plan_dense)


def test_an_eager_step_is_ours_when_our_kernel_ran(monkeypatch):
    server, launches = Server(), spy(monkeypatch, decoder, "launch_dense")
    server.attends = True
    server.step(2)
    assert len(launches) == 1 and counted() == {OURS: (1, 2)}


def test_a_replay_counts_its_real_tokens_under_the_routes_of_its_padded_size(monkeypatch):
    route_to_stock(monkeypatch, lambda _, batch: batch in (1, 4))
    server = Server()
    server.capture(4, 2)
    assert counted() == {}
    for requests in (1, 3, 2, 3):
        server.step(requests)
    assert counted() == {OURS: (2, 3), ("stock", "routed", "slower"): (2, 6)}


def test_a_graph_that_was_captured_without_us_is_stock(monkeypatch):
    server = Server()
    server.capture(4)
    server.backend.init_forward_metadata(server.batch(2))  # A warm-up at the same size is ours.
    monkeypatch.setattr(server.backend, "init_forward_metadata_out_graph", mock.Mock())
    server.capture(2)
    server.step(2)
    assert counted() == {("stock", "other", ""): (1, 2)}


def test_a_step_with_any_stock_layer_is_only_partly_ours(monkeypatch):
    route_to_stock(monkeypatch, lambda spec, batch: spec.window and batch == 2)
    server = Server([dense.gqa_layer(0), dense.gqa_layer(1, sliding_window_size=31)])
    server.step(2)
    server.step(3)
    Server([dense.gqa_layer(0), dense.gqa_layer(1, logit_cap=1e6)]).step(1)
    partly = {("partly", "routed", "slower"): (1, 2), ("partly", "stock_layers", ""): (1, 1)}
    assert counted() == partly | {OURS: (1, 3)}


def test_only_the_targets_decoded_tokens_count():
    server = Server()
    server.capture(2)
    server.step(1, "IDLE")
    server.step(3, "EXTEND", extend_seq_lens_cpu=[9, 1, 7])
    server.runner.is_draft_worker = True
    server.step(2)
    assert counted() == {}
    server.runner.is_draft_worker = False
    server.step(3, "MIXED", extend_seq_lens_cpu=[9, 1, 1])
    server.step(3, "EXTEND", extend_seq_lens_cpu=[1, 1, 1], global_num_tokens_cpu=[3, 80])
    assert counted() == {("stock", "mixed", ""): (2, 5)}


def test_a_verify_counts_its_drafts_and_a_step_without_them_is_stock():
    server = Server(drafts=3)
    server.capture(2)
    server.step(1)
    server.step(3)
    server.backend.init_forward_metadata(batch := server.batch(3))  # As while the draft runs.
    server.runner.eager_runner.execute = lambda *_, **__: None
    server.runner.forward(batch)
    server.backend.init_forward_metadata(batch)  # What a warm-up leaves is not the next step's.
    server.step(3, "DECODE")
    assert counted() == {OURS: (3, 21), ("stock", "no_drafts", ""): (1, 3)}


def test_nothing_is_ours_after_a_fallback():
    server = Server()
    server.capture(2)
    fall_back("a call failed", Settings())
    server.step(2)
    assert counted() == {("stock", "fallback", ""): (1, 2)}


@pytest.mark.full
def test_the_last_steps_are_published_while_the_server_is_idle():
    server = Server()
    server.step(2)
    wait_for(lambda: publisher.status.steps, seconds=20 * COUNTS_REPORT_S)
    assert [(each.route, each.tokens) for each in publisher.status.steps] == [("ours", 2)]
