"""Decode through vLLM's own GQA and MLA layers, caches and metadata builders."""

import pytest
import torch
from vllm.config import CUDAGraphMode
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends import utils

from sglang_wavefill.engines.common.status import publisher
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.dense import decoder
from tests.helpers import DEVICE, assert_matches

from . import dense_engine as dense
from . import engine

ON_GPU = DEVICE == "cuda"
# Past a page's end, one key, and a graph's padding. The second batch is larger than any graph.
LENGTHS = [130, 1, 65, 0], [7, 64, 3, 200, 17]
FP8 = "--kv-cache-dtype", "fp8"
LAYOUTS = ("HND",) if engine.OLDEST else ("LBHNC", "LHBNC", "BLHNC", "BLNHC", "BHLNC")
MLA_BACKENDS = ("TRITON_MLA", "FLASH_ATTN_MLA", "FLASHMLA") if ON_GPU else ("TRITON_MLA",)


@pytest.fixture(autouse=True)
def strict(monkeypatch):
    monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", "1")


@pytest.fixture
def launches(monkeypatch):
    return engine.spy(monkeypatch, decoder, "launch_dense")


def check_gqa(server, monkeypatch, launches, batches=LENGTHS):
    for lengths in batches:
        batch = server.batch(lengths)
        for layer in server.layers:
            calls, before = engine.spy(monkeypatch, layer.impl, "forward"), len(launches)
            with server.running(batch):
                out = layer(*dense.gqa_inputs(server, len(lengths)))
            assert len(launches) == before + 1
            reference = dense.gqa_reference(layer, batch, q=calls[0][1])
            assert_matches(out.view_as(reference), reference)


@pytest.mark.parametrize(
    ("backend", "flags"),
    [("TRITON_ATTN", ("--dtype", "float16")), ("TRITON_ATTN", FP8), ("FLASH_ATTN", ()),
     ("FLASH_ATTN", FP8)],
)  # fmt: skip
def test_gqa_matches_the_reference(tmp_path, monkeypatch, launches, backend, flags):
    server = dense.fill_caches(dense.gqa_server(tmp_path, *dense.within(backend), *flags))
    check_gqa(server, monkeypatch, launches)
    assert server.layers[0].get_attn_backend().get_name() == backend
    if (backend, flags) == ("FLASH_ATTN", FP8):
        assert server.layers[0].query_quant, "vLLM should have narrowed q to FP8"


def test_wide_heads_of_a_model_whose_images_attend_both_ways(tmp_path, monkeypatch, launches):
    monkeypatch.setattr(engine, "LLAMA", engine.LLAMA | {"is_mm_prefix_lm": True})
    monkeypatch.setattr(dense, "DIM", 512)  # As in Gemma 4's global layers.
    server = dense.gqa_server(tmp_path, *dense.within("TRITON_ATTN"), layers=[{}])
    assert server.config.model_config.is_mm_prefix_lm
    check_gqa(dense.fill_caches(server), monkeypatch, launches, LENGTHS[:1])


if not engine.OLDEST:

    def test_a_joined_backend_gives_us_its_causal_steps(tmp_path, monkeypatch, launches):
        monkeypatch.setattr(engine, "LLAMA", engine.LLAMA | {"is_mm_prefix_lm": True})
        monkeypatch.setattr(dense, "DIM", 256)
        layers = {}, {"per_layer_sliding_window": 64}  # As in Gemma 3.
        flags = *dense.within("TRITON_FLASH_ATTN"), "--dtype", "float16"
        server = dense.fill_caches(dense.gqa_server(tmp_path, *flags, layers=layers))
        assert "within TritonFlashAttentionBackend" in publisher.status.detail
        check_gqa(server, monkeypatch, launches, LENGTHS[:1])
        # A graph's capture is ours. The last token of an image that outreaches the window is not.
        for step in {"capturing": True}, {"mm_req_doc_ranges": {0: [(2, 99)]}}:
            with server.running(server.batch([100], **step)):
                server.layers[1](*dense.gqa_inputs(server, 1))
            assert len(launches) == 3


@pytest.mark.parametrize("layout", LAYOUTS)
def test_other_orders_of_the_cache_are_read_in_place(
    request, tmp_path, monkeypatch, launches, layout
):
    monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", layout)
    if engine.OLDEST:
        utils.get_kv_cache_layout.cache_clear()
        request.addfinalizer(utils.get_kv_cache_layout.cache_clear)
    server = dense.fill_caches(dense.gqa_server(tmp_path, *dense.within("TRITON_ATTN")))
    pages = server.layers[-1].kv_cache
    assert (pages.stride(1) > pages.stride(2)) == (layout.index("H") < layout.index("N"))
    check_gqa(server, monkeypatch, launches, LENGTHS[:1])
    assert launches[-1][0].k.data_ptr() == pages.data_ptr()


@pytest.mark.parametrize("flags", [(), ("--disable-hybrid-kv-cache-manager",)], ids=["own", "one"])
def test_windows_sinks_and_caps(tmp_path, monkeypatch, launches, wavefill_log, flags):
    sinks = torch.randn(dense.HEADS, device=DEVICE).bfloat16() + 2
    layers = {"per_layer_sliding_window": 64, "sinks": sinks}, {"logits_soft_cap": 2.0}
    server = dense.fill_caches(dense.gqa_server(tmp_path, *flags, layers=layers))
    check_gqa(server, monkeypatch, launches)
    plans = [line for line in wavefill_log() if line.startswith("wavefill plan")]
    assert [line.count("TARGET_CTAS") for line in plans] == [2, 2]


@pytest.mark.parametrize(
    ("backend", "flags"), [*((name, ()) for name in MLA_BACKENDS), ("TRITON_MLA", FP8)]
)
def test_mla_matches_the_reference(tmp_path, monkeypatch, launches, backend, flags):
    server = dense.fill_caches(dense.mla_server(tmp_path, *dense.within(backend), *flags))
    for lengths in LENGTHS:
        batch, rows = server.batch(lengths), len(lengths)
        for layer in server.layers:
            calls, before = engine.spy(monkeypatch, layer.impl, "forward_mqa"), len(launches)
            q = dense.normal(server, rows, dense.MLA_HEADS, dense.NOPE + dense.ROPE)
            new = dense.normal(server, rows, dense.RANK), dense.normal(server, rows, 1, dense.ROPE)
            with server.running(batch):
                out = layer(q, *new, output_shape=(rows, dense.MLA_HEADS * dense.NOPE))
            assert len(launches) == before + 1
            latent = dense.mla_reference(layer, batch, q=calls[0][0])
            assert_matches(launches[-1][1], latent)
            assert_matches(
                out, torch.einsum("bhr,hrv->bhv", latent, layer.W_UV.double()).flatten(1)
            )


@pytest.mark.parametrize(("lengths", "queries"), [([9], [9]), ([30, 12], [1, 5])])
def test_prefill_and_mixed_batches_are_stocks(tmp_path, launches, lengths, queries):
    server = dense.fill_caches(dense.gqa_server(tmp_path, *dense.EXACT_STOCK))
    layer, inputs = server.layers[0], dense.gqa_inputs(server, sum(queries))
    server.batch([5, 6])  # Its lists must not outlive their step.
    batch = server.batch(lengths, queries)
    with server.running(batch):
        out = layer(*inputs)
    last_rows = torch.tensor(queries).cumsum(0) - 1
    reference = dense.gqa_reference(
        layer, batch, inputs[0][last_rows].unflatten(1, (dense.HEADS, -1))
    )
    assert_matches(out[last_rows].view_as(reference), reference)
    assert not launches
    assert publisher.status.state == "active"


def test_it_claims_only_the_graphs_and_the_invariance_that_it_has(tmp_path):
    server = dense.gqa_server(tmp_path, *dense.within("TRITON_ATTN")).allocate_caches()
    ours = server.layers[0].get_attn_backend()
    stock = ours.__bases__[1]
    assert stock.get_builder_cls()._cudagraph_support == AttentionCGSupport.ALWAYS
    assert server.graphs.min_cg_support == AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE
    assert stock.supports_batch_invariance()
    assert not ours.supports_batch_invariance()


def test_graphed_batches_share_buffers_whose_addresses_last(tmp_path):
    server = dense.fill_caches(dense.gqa_server(tmp_path))
    impl, name = server.layers[0].impl, server.layers[0].layer_name

    def addresses(lengths):
        step = impl.metadata_builder.find(impl, server.batch(lengths).metadata[name])
        return [buffer.data_ptr() for buffer in step.buffers]

    captured = addresses([1] * engine.MAX_GRAPHED)
    assert addresses([9] * (engine.MAX_GRAPHED + 1))[1] != captured[1]
    assert addresses([engine.CONTEXT, 3]) == captured


def test_small_steps_share_no_prefixes_once_vllm_gives_up_its_full_graphs(tmp_path):
    """It does so for a backend that cannot graph a verify, after it has made the builders."""
    server = dense.fill_caches(dense.gqa_server(tmp_path))
    layer = server.layers[0]

    def shares():
        metadata = server.batch([300] * 4).metadata[layer.layer_name]
        return bool(layer.impl.metadata_builder.find(layer.impl, metadata).plan.sharing)

    assert shares()
    server.config.compilation_config.cudagraph_mode = CUDAGraphMode.PIECEWISE
    assert not shares()


def test_the_first_layer_packs_so_that_a_replay_costs_the_host_nothing(tmp_path, monkeypatch):
    server = dense.fill_caches(dense.gqa_server(tmp_path))
    packings = engine.spy(monkeypatch, decoder, "launch_page_packing")
    batch = server.batch([1], capturing=True)
    assert not packings
    for passes in (1, 2):  # A warm-up, and then the capture, on the same metadata.
        with server.running(batch):
            for layer in server.layers:
                layer(*dense.gqa_inputs(server, 1))
                assert len(packings) == passes


def test_stocks_builder_still_learns_of_a_window_when_its_first_step_only_decodes(
    tmp_path, monkeypatch
):
    layers = [{"per_layer_sliding_window": 64}] * 2
    server = dense.gqa_server(tmp_path, *dense.within("FLASH_ATTN"), layers=layers)
    builder = server.layers[0].get_attn_backend().get_builder_cls()
    fast, build = [], builder.__bases__[1].build

    def noting(*arguments, fast_build):
        fast.append(fast_build)
        return build(*arguments, fast_build=fast_build)

    monkeypatch.setattr(builder.__bases__[1], "build", noting)
    dense.fill_caches(server).batch([5, 6])
    server.batch([9], [9])
    assert fast == [False, True, False]


def test_vllm_leaves_room_for_the_lists_when_it_sizes_its_cache(tmp_path, monkeypatch):
    server = dense.gqa_server(tmp_path)
    monkeypatch.setattr(engine.Worker, "determine_available_memory", lambda _: 1 << 30)
    left = (1 << 30) - server.worker.determine_available_memory()
    impl = server.allocate_caches().layers[0].impl
    step = impl.metadata_builder.find(impl, server.batch([5]).metadata[server.layers[0].layer_name])
    assert left == step.buffers.kv_indices.nbytes


def test_graphs_that_skipped_a_layer_are_reported(tmp_path):
    server = dense.fill_caches(dense.gqa_server(tmp_path))
    with server.running(server.batch([1], capturing=True)):
        server.layers[0](*dense.gqa_inputs(server, 1))
    with pytest.raises(Unsupported, match="1 of 2 attention layers without calling us"):
        server.finish_warming_up()


@pytest.mark.gpu
def test_a_graph_that_was_captured_at_length_1_follows_later_steps(tmp_path):
    server = dense.fill_caches(dense.gqa_server(tmp_path))
    layer, inputs, graph = server.layers[0], dense.gqa_inputs(server, 4), torch.cuda.CUDAGraph()
    with server.running(server.batch([1] * 4, capturing=True)):
        layer(*inputs)
        with torch.cuda.graph(graph):
            out = layer(*inputs)
    for lengths in ([engine.CONTEXT, 300, 1, 17], [40, 0, 0, 0]):
        server.batch([3] * 5)
        batch = server.batch(lengths)
        graph.replay()
        reference = dense.gqa_reference(layer, batch, inputs[0].unflatten(1, (dense.HEADS, -1)))
        assert_matches(out.view_as(reference), reference)


@pytest.mark.full
def test_cached_blocks_are_read_once_and_the_status_says_so(tmp_path, monkeypatch, free_sharing):
    server = dense.fill_caches(dense.gqa_server(tmp_path, *dense.within("TRITON_ATTN")))
    layer, lengths = server.layers[0], [260, 30, 300]
    batch, pages = server.batch(lengths), 256 // server.page_sizes[0]
    table = batch.tables[layer.layer_name]
    table[2, :pages] = table[0, :pages]
    calls = engine.spy(monkeypatch, layer.impl, "forward")
    with server.running(batch):
        out = layer(*dense.gqa_inputs(server, len(lengths)))
    reference = dense.gqa_reference(layer, batch, q=calls[0][1])
    assert_matches(out.view_as(reference), reference)
    server.batch(lengths)
    assert dict(publisher.status.sharing) == {"keys_listed": sum(lengths), "reads_saved": 256}
