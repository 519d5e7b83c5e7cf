"""A DSA model's runner, pool, indexer and metadata, from the engine's own classes, on a CPU."""

from unittest.mock import MagicMock

import torch

from . import engine

# isort: split
from sglang.srt.layers.attention.dsa import dsa_indexer
from sglang.srt.layers.attention.dsa.dsa_topk_backend import DSATopKBackend
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from sglang.test.kits.attention_unittest.attention_methods import dsa_attention as kit

from sglang_wavefill.engines.sglang.flag import MARK

from .sparse_engine import PAGE, TOP_K, IndexerInputs

HEADS, CONTEXT, SCALE = 4, 192, 0.07
PAGES = [[0, 0, 0], [7, 2, 5], [3, 8, 1]]


def make_runner(sub_backend="fa3", fp8=False, drafts=0, flagged=True):
    mode = engine.ForwardMode["TARGET_VERIFY" if drafts else "DECODE"]
    case = kit.DSAAttentionCase("wavefill", "dsa", mode, HEADS, 1, PAGE, (1,) * 3, (drafts,) * 3)
    config = kit.TinyDSAModelConfig(
        num_heads=HEADS, head_dim=576, hidden_size=256, context_len=CONTEXT, num_kv_heads=1,
        qk_nope_head_dim=512, qk_rope_head_dim=64, index_topk=TOP_K,
    )  # fmt: skip
    runner = kit.DSAMockModelRunner(
        case=case, model_config=config, dtype=torch.bfloat16, device="cpu", head_dim=576,
        max_context_len=CONTEXT, dsa_decode_backend=sub_backend, fp8_kv_cache=fp8,
    )  # fmt: skip
    runner.is_draft_worker = False
    runner.spec_algorithm = SpeculativeAlgorithm["EAGLE" if drafts else "NONE"]
    indexer = dsa_indexer.Indexer(
        hidden_size=256, index_n_heads=engine.INDEX_HEADS, index_head_dim=128, rope_head_dim=64,
        index_topk=TOP_K, q_lora_rank=64, max_position_embeddings=CONTEXT, rope_theta=1e4,
        layer_id=0, scale_fmt=None,
    )  # fmt: skip
    indexer.sm_count = 132
    runner.model = torch.nn.Sequential(indexer)
    slots = torch.tensor(PAGES)[..., None] * PAGE + torch.arange(PAGE)
    runner.req_to_token_pool.req_to_token[:3] = slots.flatten(1)
    if flagged:
        setattr(runner.server_args, MARK, True)
    return runner


def build(runner):
    backend = engine.ATTENTION_BACKENDS["dsa"](runner)
    # Their defaults need FlashMLA and CUDA.
    backend._compute_flashmla_metadata = MagicMock()
    backend.dsa_topk_backend, backend.use_fused_topk = DSATopKBackend.TORCH, False
    return backend


class Step:
    """Two requests and one of padding, through the engine's metadata, indexer and top-k."""

    def __init__(self, runner, backend):
        torch.manual_seed(0)
        self.backend, self.pool, self.indexer = backend, runner.token_to_kv_pool, runner.model[0]
        self.layer = RadixAttention(HEADS, 576, SCALE, num_kv_heads=1, layer_id=0, v_head_dim=512)
        lengths, drafts = [127, 20, 1], backend.speculative_num_draft_tokens
        added = range(1, drafts + 1) if drafts else [0]
        self.lengths = [length + each for length in lengths for each in added]
        requests, rows = torch.tensor([1, 2, 0]), len(self.lengths)
        self.slots = runner.req_to_token_pool.req_to_token[requests.repeat_interleave(len(added))]
        self.batch = ForwardBatch(
            forward_mode=engine.ForwardMode["TARGET_VERIFY" if drafts else "DECODE"],
            batch_size=3, req_pool_indices=requests, seq_lens=torch.tensor(lengths),
            seq_lens_cpu=torch.tensor(lengths), seq_lens_sum=sum(lengths),
            input_ids=torch.zeros(rows, dtype=torch.long),
            out_cache_loc=self.slots[range(rows), [n - 1 for n in self.lengths]].long(),
        )  # fmt: skip
        backend.init_cuda_graph_state(3, rows)
        # A replay would fill it, but a verifying one needs CUDA.
        backend.decode_cuda_graph_metadata["page_table"].copy_(self.slots)
        backend.init_forward_metadata_out_graph(self.batch, in_capture=True)

        self.keys = torch.randn(self.pool.size, 1, 576).bfloat16()
        stale = self.keys.index_fill(0, self.batch.out_cache_loc, 100)
        # Only those in use, since the interpreter is slow to quantise each.
        used = torch.cat([row[:n] for row, n in zip(self.slots, self.lengths, strict=True)])
        used = used.unique().long()
        self.pool.set_mla_kv_buffer(self.layer, used, *halves(stale[used]))
        self.inputs = IndexerInputs(self.pool.get_index_k_with_scale_buffer(0), rows)
        # As the model has them: one from a product over heads, the other a slice of wider rows.
        self.q = torch.randn(HEADS, rows, 512).bfloat16().transpose(0, 1)
        self.q_rope = torch.randn(rows, HEADS, 192).bfloat16()[..., 128:]

    def choose(self):
        metadata = self.backend.get_indexer_metadata(0, self.batch)
        with forward_context(ForwardContext(attn_backend=self.backend)):
            return self.indexer._get_topk_paged(
                self.batch, 0, self.inputs.q, self.inputs.weights, metadata
            )

    def attend(self, chosen, **options):
        k, k_rope = halves(self.keys[self.batch.out_cache_loc])
        options = {"q": self.q, "q_rope": self.q_rope} | options
        return self.backend.forward(
            options.pop("q"), k, k, self.layer, self.batch, k_rope=k_rope, topk_indices=chosen,
            **options,
        )  # fmt: skip

    def reference(self, chosen, keys=None):
        """By default on the cache's own values, read without our layout code."""
        keys = (self._stored() if keys is None else keys).flatten(1).double()
        q, results = torch.cat([self.q, self.q_rope], dim=2).double(), []
        for row, positions in enumerate(chosen):
            own = keys[self.slots[row, positions[positions >= 0].long()].long()]
            results.append((q[row] @ own.T * SCALE).softmax(1) @ own[:, :512])
        return torch.stack(results)

    def _stored(self):
        rows = self.pool.get_key_buffer(0).flatten(1)
        if rows.dtype == torch.bfloat16:
            return rows
        scales = rows[:, 512:528].view(torch.float32).repeat_interleave(128, dim=1)
        return torch.cat([rows[:, :512].double() * scales, rows[:, 528:].view(torch.bfloat16)], 1)


def slots_of(page_table, topk_indices, **_):
    """The engine's own takes only lists of 2,048."""
    slots = page_table.gather(1, topk_indices.clamp_min(0).long())
    return slots.masked_fill(topk_indices < 0, -1)


def halves(keys):
    return [half.contiguous() for half in keys.split([512, 64], dim=-1)]
