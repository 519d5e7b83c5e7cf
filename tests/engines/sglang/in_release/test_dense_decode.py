"""Our dense backend on each of the engine's pools, against attention computed from scratch."""

from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from . import dense_engine, engine
from .dense_engine import LENGTHS, History, build, decode_batch, gqa_layer, make_runner

# isort: split
from sglang.srt.layers.attention.triton_backend import TritonAttnBackend

from sglang_wavefill.engines.common.status import publisher
from sglang_wavefill.engines.sglang.backends import dense_metadata
from sglang_wavefill.ops.dense import decoder
from sglang_wavefill.ops.dense.params import latent_and_rope
from tests.helpers import assert_matches


@pytest.fixture(autouse=True)
def strict_and_small(monkeypatch):
    monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", "1")
    monkeypatch.setenv("SGLANG_WAVEFILL_SM_COUNT", "3")
    monkeypatch.setattr(TritonAttnBackend, "forward_decode", None)  # Stock must not be what ran.
    torch.manual_seed(0)


def start(layers, pool):
    runner = make_runner(layers, pool)
    backend, batch = build(runner), decode_batch(runner, LENGTHS)
    backend.init_forward_metadata(batch)
    return runner, backend, batch


def test_it_is_still_the_stock_class_and_says_that_it_is_active(wavefill_log):
    _, backend, _ = start([gqa_layer()], dense_engine.mha_pool())
    assert isinstance(backend, TritonAttnBackend)
    active, plan = wavefill_log()
    assert active.startswith("wavefill active") and "4/2x64 within TritonAttnBackend" in active
    assert plan.startswith("wavefill plan, batch 3: 4/2x64 TARGET_CTAS=12 NSPLIT=2")


@pytest.mark.parametrize("pool", [dense_engine.mha_pool, dense_engine.window_pool])
def test_full_and_window_layers_with_sinks_and_a_cap(pool):
    layers = [gqa_layer(0, logit_cap=1.5), gqa_layer(1, sliding_window_size=31)]
    runner, backend, batch = start(layers, pool())
    for layer, keys, sinks in zip(layers, (None, 32), (None, torch.randn(4)), strict=True):
        history = History(runner, layer)
        result = backend.forward(*history.inputs(), layer, batch, sinks=sinks)
        assert_matches(result, history.attention(keys, sinks))


def test_a_window_of_128_attends_the_keys_that_hugging_face_does():
    from sglang.srt.models.gpt_oss import get_attention_sliding_window_size
    from transformers import GptOssConfig
    from transformers.masking_utils import sliding_window_causal_mask_function

    config = GptOssConfig(sliding_window=128)
    layer = gqa_layer(1, sliding_window_size=get_attention_sliding_window_size(config))
    runner, backend, batch = start([layer], dense_engine.window_pool())
    history, positions = History(runner, layer), torch.arange(max(LENGTHS))
    history.k[:], history.v[:] = 0, positions[:, None, None]
    history.store()
    result = backend.forward(*history.inputs(), layer, batch)
    visible = sliding_window_causal_mask_function(config.sliding_window)
    for row, length in zip(result, LENGTHS, strict=True):
        seen = visible(0, 0, torch.tensor(length - 1), positions)
        assert row.tolist() == pytest.approx(
            [positions[seen].double().mean().item()] * 256, abs=0.2
        )


@pytest.mark.parametrize(
    ("dtype", "held_as"), [(torch.float8_e4m3fn, torch.tensor), (torch.float8_e5m2, float)]
)
def test_an_fp8_cache_with_scales(dtype, held_as):
    layer = gqa_layer()
    layer.k_scale, layer.v_scale = held_as(0.25), held_as(0.03125)
    runner, backend, batch = start([layer], dense_engine.mha_pool(dtype))
    history = History(runner, layer)
    assert_matches(backend.forward(*history.inputs(), layer, batch), history.attention())


def test_a_captured_launch_follows_a_weight_update_of_the_scales(monkeypatch):
    layer, launches = gqa_layer(), []
    layer.k_scale, layer.v_scale = torch.tensor(1.0), torch.tensor(1.0)
    runner, backend, batch = start([layer], dense_engine.mha_pool(torch.float8_e4m3fn))
    launch = decoder.launch_dense
    monkeypatch.setattr(decoder, "launch_dense", lambda *given, **_: launches.append(given))
    history = History(runner, layer)
    result = backend.forward(*history.inputs(), layer, batch)
    layer.v_scale.fill_(0.25)
    launch(*launches[0])
    assert_matches(result, history.attention() * 0.25)


def test_a_layer_that_shares_anothers_keys_stores_none():
    layer = gqa_layer()
    runner, backend, batch = start([layer], dense_engine.mha_pool())
    history = History(runner, layer)
    backend.forward(*history.inputs(), layer, batch)
    result = backend.forward(history.inputs()[0], None, None, layer, batch, save_kv_cache=False)
    assert_matches(result, history.attention())


@pytest.mark.parametrize("split", [False, True])
def test_mla_with_its_rope_columns_joined_or_apart(split):
    layers = dense_engine.mla_layers()
    runner, backend, batch = start(layers, dense_engine.mla_pool())
    history, options = History(runner, layers[0]), {}
    q, k, v = history.inputs()
    if split:  # As models call FlashAttention and FlashInfer.
        (q, q_rope), (k, k_rope) = latent_and_rope(q, 512), latent_and_rope(k, 512)
        options = {"q_rope": q_rope, "k_rope": k_rope}
    assert_matches(backend.forward(q, k, v, layers[0], batch, **options), history.attention())


def test_a_hybrid_linear_model_sends_its_full_layers_to_us():
    from sglang.srt.layers.attention.hybrid_linear_attn_backend import HybridLinearAttnBackend

    layer, linear = gqa_layer(3), MagicMock()
    runner = make_runner([gqa_layer(0), layer], dense_engine.hybrid_pool())  # As Ling builds them.
    hybrid, batch = (
        HybridLinearAttnBackend(build(runner), linear, [3]),
        decode_batch(runner, LENGTHS),
    )
    hybrid.init_forward_metadata(batch)
    history = History(runner, layer)
    assert_matches(hybrid.forward(*history.inputs(), layer, batch), history.attention())
    linear.init_forward_metadata.assert_called_once_with(batch)


def test_replay_refills_the_captured_buffers_and_padding_gets_no_keys():
    layer = gqa_layer(1, sliding_window_size=99)
    runner = make_runner([layer], dense_engine.window_pool())
    backend = build(runner)
    backend.init_cuda_graph_state(8, 8)
    backend.init_forward_metadata_out_graph(decode_batch(runner, [], padding=5), in_capture=True)
    captured = backend._group_metadata

    batch = decode_batch(runner, LENGTHS, padding=2)
    backend.init_forward_metadata_out_graph(batch)
    history, backend._group_metadata = (
        History(runner, layer),
        captured,
    )  # A graph holds those addresses.
    runner.req_to_token_pool.req_to_token.zero_()  # The scheduler may, once a replay has begun.
    result = backend.forward(*history.inputs(padding=2), layer, batch)
    assert_matches(result[:3], history.attention(100))
    assert (result[3:] == 0).all()


def test_a_captured_batch_replays_our_graph_only_on_the_buffers_that_it_read(monkeypatch):
    replays = []

    def captured(launch):
        return SimpleNamespace(replay=lambda: replays.append(launch()))

    monkeypatch.setattr(dense_metadata, "_capture_graph", captured)
    monkeypatch.setattr(dense_metadata, "_can_use_graphs", lambda: True)
    layer = gqa_layer(1, sliding_window_size=99)
    runner = make_runner([layer], dense_engine.window_pool())
    backend, static = build(runner), decode_batch(runner, [1] * 3)
    backend.init_cuda_graph_state(8, 8)
    backend.init_forward_metadata_out_graph(static, in_capture=True)

    def replays_after(batch):
        backend.init_forward_metadata_out_graph(batch)
        history = History(runner, layer, batch.seq_lens.tolist())
        assert_matches(backend.forward(*history.inputs(), layer, batch), history.attention(100))
        return len(replays)

    static.seq_lens.copy_(torch.tensor(LENGTHS))
    assert replays_after(static) == 1
    assert replays_after(decode_batch(runner, LENGTHS[::-1])) == 1
    pool = runner.pool_for_us
    pool.full_to_swa_index_mapping = pool.full_to_swa_index_mapping.clone()
    assert replays_after(static) == 1


@pytest.mark.parametrize(("sharing", "most_mib"), [("off", 9), ("on", 33)])
def test_stocks_mla_graph_scratch_is_not_inherited(monkeypatch, wavefill_log, sharing, most_mib):
    monkeypatch.setenv("SGLANG_WAVEFILL_SHARE_PREFIXES", sharing)
    backend = build(make_runner(dense_engine.mla_layers(16), dense_engine.mla_pool()))
    backend.init_cuda_graph_state(256, 256)
    assert not hasattr(backend, "cuda_graph_attn_logits")
    assert backend.decoder.scratch.nbytes < most_mib << 20
    assert wavefill_log()[-1] == "wavefill index lists: 0.2 MiB, for graphs up to batch 256"


def test_prefill_is_stocks_and_an_idle_step_is_harmless(monkeypatch):
    _, backend, _ = start([gqa_layer()], dense_engine.mha_pool())
    idle, prefill, stock = engine.forward_batch("IDLE"), engine.forward_batch("EXTEND"), MagicMock()
    idle.batch_size, idle.req_pool_indices, idle.seq_lens = 0, torch.empty(0), torch.empty(0)
    for name in ("init_forward_metadata", "forward_extend"):
        monkeypatch.setattr(TritonAttnBackend, name, getattr(stock, name))
    backend.init_forward_metadata(idle)
    backend.init_forward_metadata(prefill)
    stock.init_forward_metadata.assert_called_once_with(prefill)
    assert backend.forward(0, 0, 0, gqa_layer(), prefill) is stock.forward_extend.return_value


@pytest.mark.full
def test_a_cached_prefix_is_read_once_and_the_status_says_so(free_sharing):
    layer, lengths = gqa_layer(), (200, 150, 180)
    runner = make_runner([layer], dense_engine.mha_pool())
    table = runner.req_to_token_pool.req_to_token
    table[3, :160] = table[1, :160]
    backend, batch = build(runner), decode_batch(runner, lengths)
    history = History(runner, layer, lengths)
    history.k[2, :160], history.v[2, :160] = history.k[0, :160], history.v[0, :160]
    history.store()
    backend.init_forward_metadata(batch)
    assert_matches(backend.forward(*history.inputs(), layer, batch), history.attention())
    backend.init_forward_metadata(batch)
    assert dict(publisher.status.sharing) == {"keys_listed": sum(lengths), "reads_saved": 160}
