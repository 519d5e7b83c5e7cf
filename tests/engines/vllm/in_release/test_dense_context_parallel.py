"""MLA on two context-parallel ranks, which take turns in one process."""

from unittest.mock import MagicMock

import pytest
import torch
from vllm.distributed import parallel_state
from vllm.v1.attention.backends.utils import get_dcp_local_seq_lens

from sglang_wavefill.ops.dense import decoder
from tests.helpers import DEVICE, assert_matches

from . import dense_engine as dense
from . import engine

if engine.OLDEST:
    from vllm.v1.attention.ops.dcp_alltoall import _lse_weighted_combine
else:
    from vllm.v1.attention.ops.dcp import _lse_weighted_combine

RANKS = 2
# The second rank has one key fewer of the first request, and none of the second or of padding.
LENGTHS = [131, 1, 40, 0]


@pytest.fixture
def start(tmp_path, monkeypatch):
    def run(heads, *flags):
        # This makes vLLM's groups, of one rank each.
        engine.Server(engine.resolve(tmp_path, engine.LLAMA), lambda _: [])
        monkeypatch.setattr(parallel_state, "_DCP", MagicMock(world_size=RANKS, rank_in_group=0))
        flags = "-tp", str(RANKS), "-dcp", str(RANKS), *flags
        server = dense.mla_server(tmp_path, *dense.within("TRITON_MLA"), *flags, heads=heads)
        return dense.fill_caches(server)

    monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", "1")
    return run


def attend(server, rank, q, stock):
    """Each layer stands for a rank. Returns its result, its log-sum-exp and its requests' keys."""
    layer, lengths = server.layers[rank], torch.tensor(LENGTHS, dtype=torch.int32)
    own = get_dcp_local_seq_lens(lengths, RANKS, rank).to(DEVICE)
    batch = server.batch(LENGTHS, dcp_local_seq_lens=own)
    kind = type(layer.impl).__bases__[1] if stock else type(layer.impl)
    with server.running(batch):
        step = batch.metadata[layer.layer_name]
        out, lse = kind.forward_mqa(layer.impl, q, dense.stored(layer), step, layer)
    batch = batch._replace(lengths=own.tolist())
    return out, lse, [dense.rows_of(layer, batch, request)[:, 0] for request in range(len(q))]


@pytest.mark.parametrize(
    ("heads", "flags", "stock_rank"),
    [
        pytest.param(64, ("--kv-cache-dtype", "fp8"), None, id="kimi"),
        pytest.param(16, ("--dtype", "float16"), 0, id="beside stock"),
    ],
)
def test_vllm_joins_the_ranks_results_into_the_reference(
    start, monkeypatch, planned_for_sm120, heads, flags, stock_rank
):
    server, launches = (
        start(heads // RANKS, *flags),
        engine.spy(monkeypatch, decoder, "launch_dense"),
    )
    layer, q = server.layers[0], dense.normal(server, len(LENGTHS), heads, 576)
    outs, lses, keys = zip(
        *(attend(server, r, q, r == stock_rank) for r in range(RANKS)), strict=True
    )
    assert len(launches) == RANKS - (stock_rank is not None)
    assert lses[0].dtype == lses[1].dtype, "the ranks gather these into one tensor"
    assert lses[1][1].isneginf().all() and not outs[1][1].any()

    joined = _lse_weighted_combine(
        torch.stack(outs).float(), torch.stack(lses).float(),
        is_lse_base_on_e=layer.impl.lse_base_on_e,
    )  # fmt: skip
    rows = [
        torch.cat(shares) * dense.scale_of(layer, "_k_scale") for shares in zip(*keys, strict=True)
    ]
    assert [*map(len, rows)] == LENGTHS
    reference = [
        (query.double() @ seen.T * layer.scale).softmax(1) @ seen[:, : dense.RANK]
        for query, seen in zip(q, rows, strict=True)
    ]
    assert_matches(joined[:-1], torch.stack(reference[:-1]))
