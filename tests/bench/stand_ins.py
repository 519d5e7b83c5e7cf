"""What `bench` and `tune` need in place of a GPU: a stopwatch, and the stock kernels' libraries.

Each stock kernel takes the arguments of the real one, and computes in float64.
"""

import sys
from types import SimpleNamespace

import torch

from sglang_wavefill import SparseCache
from sglang_wavefill.bench import command, runner, timing
from sglang_wavefill.bench.runner import OPS
from sglang_wavefill.ops.dense import decoder as dense_decoder
from sglang_wavefill.ops.indexer import scorer
from sglang_wavefill.ops.indexer.params import IndexerParams
from sglang_wavefill.ops.indexer.reference import indexer_reference
from sglang_wavefill.ops.sparse import decoder
from sglang_wavefill.ops.sparse.reference import sparse_decode_reference
from tests.helpers import DEVICE


def use_stopwatch(monkeypatch, microseconds):
    """On six SMs, and without the start-up checks, which have tests of their own."""
    timer = SimpleNamespace(
        microseconds=microseconds,
        in_turns=lambda calls, heat: {key: microseconds(each) for key, each in calls.items()},
        read_rates=lambda: (1e4, 1e4),
    )
    monkeypatch.setattr(runner, "Timer", lambda: timer)
    for module in (runner, timing):
        monkeypatch.setattr(module, "current_device", lambda: torch.device(DEVICE))
    monkeypatch.setattr(decoder, "check_configs", lambda configs, key, **_: (tuple(configs), 0.0))
    monkeypatch.setattr(dense_decoder, "check_key", lambda *_, **__: 0.0)
    monkeypatch.setattr(scorer, "check_plan", lambda plan, device: 0.0)
    monkeypatch.setattr(command, "require_gpu", lambda: None)
    monkeypatch.setenv("SGLANG_WAVEFILL_SM_COUNT", "6")


def install_stock(monkeypatch, on_call):
    """As on sm90. `on_call` is given each kernel's name and result, and may change the result."""

    def logits(q, pages, weights, lengths, table, columns):
        assert q.shape[:2] == (len(table), 1) and pages.shape[1:] == (64, 1, 132)
        result = indexer_reference(
            IndexerParams(q[:, 0], pages.flatten(1), weights, lengths, table)
        )
        return result[:, :columns].float()

    def deepgemm(q, pages, weights, lengths, table, schedule, columns, clean_logits):
        assert lengths.shape == (len(q), 1) and schedule == (len(q), 64, 132) and not clean_logits
        return on_call("deepgemm", logits(q, pages, weights, lengths[:, 0], table, columns))

    def tilelang(q, pages, weights, lengths, table, schedule, columns, clean_logits):
        assert lengths.shape == (len(q),) and not clean_logits
        return on_call("tilelang", logits(q, pages, weights, lengths, table, columns))

    def attend(q, rows, indices, lengths, scale):
        pages = rows.view(torch.uint8).view(rows.shape[:-1].numel() // 64, -1)
        cache = SparseCache(pages, 64, indices, lengths, "dsa")
        return sparse_decode_reference(q, [cache], sm_scale=scale, sinks=None).bfloat16()

    def flashmla(q, k_cache, cache_seqlens, indices, softmax_scale, **_):
        assert q.shape[1:] == (1, 64, 576) and k_cache.shape[1:] == (64, 1, 656)
        out = attend(q[:, 0], k_cache, indices[:, 0], cache_seqlens, softmax_scale)
        return on_call("flashmla", out[:, None]), None

    def flashmla_prefill(q, kv, indices, sm_scale, topk_length):
        assert q.shape[1:] == (64, 576) and kv.shape[1:] == (1, 576)
        return on_call("flashmla", attend(q, kv, indices[:, 0], topk_length, sm_scale)), None, None

    def fa3(q, k_cache, v_cache, qv, page_table, cache_seqlens, softmax_scale, **_):
        assert k_cache.shape[1:] == (1, 1, 64) and v_cache.shape[1:] == (1, 1, 512)
        whole = torch.cat([qv, q], -1), torch.cat([v_cache, k_cache], -1)
        return on_call("fa3", attend(*whole, page_table, cache_seqlens, softmax_scale))

    libraries = {
        "deep_gemm": SimpleNamespace(
            set_pdl=lambda on: None, get_num_sms=lambda: 132, fp8_paged_mqa_logits=deepgemm,
            get_paged_mqa_logits_metadata=lambda lengths, page, sms: (len(lengths), page, sms),
        ),
        f"{OPS}.dsa.tilelang_kernel": SimpleNamespace(tilelang_fp8_paged_mqa_logits=tilelang),
        f"{OPS}.flash_attention": SimpleNamespace(flash_attn_with_kvcache=fa3),
        "flash_mla": SimpleNamespace(),
        f"{OPS}.flash_mla_interface": SimpleNamespace(
            get_mla_metadata=lambda **_: (None, None), flash_mla_with_kvcache=flashmla,
            flash_mla_sparse_fwd=flashmla_prefill,
        ),
    }  # fmt: skip
    for name, library in libraries.items():
        monkeypatch.setitem(sys.modules, name, library)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))


def new_track(monkeypatch):
    """`track.us` gives the time of each stock kernel by name, and of the rest by `track.ours`.

    That is given the indexer's config, or `None`. `track.spoil` changes stock kernels' results.
    """
    track = SimpleNamespace(us={}, ours=lambda config: 10.0, spoil={}, last=None)
    real_launch = scorer.launch_indexer

    def launch(params, out, plan, use_gluon, **_):
        track.last = plan.config
        return real_launch(params, out, plan, use_gluon)

    def on_call(name, result):
        track.last = name
        return track.spoil.get(name, lambda result: result)(result)

    def microseconds(calls):
        track.last = None
        calls[-1]()
        is_stock = isinstance(track.last, str)
        return track.us.get(track.last, 20.0) if is_stock else track.ours(track.last)

    monkeypatch.setattr(scorer, "launch_indexer", launch)
    use_stopwatch(monkeypatch, microseconds)
    install_stock(monkeypatch, on_call)
    return track
