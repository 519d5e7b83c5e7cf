"""A vLLM worker with real arguments, layers, caches and metadata builders, and no model runner."""

import inspect
import json
import tempfile
from contextlib import contextmanager
from functools import cache, wraps
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import torch
import vllm
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.forward_context import set_forward_context
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.engine import core
from vllm.v1.worker.gpu import attn_utils
from vllm.v1.worker.gpu_worker import Worker
from vllm.v1.worker.workspace import init_workspace_manager

from tests.helpers import DEVICE

OLDEST = vllm.__version__ == "0.26.0"
FLAG = "--attention-backend", "CUSTOM" if OLDEST else "wavefill"
CONTEXT, MAX_REQUESTS, MAX_GRAPHED = 1_024, 8, 4
FEW_GRAPHS = (
    f"--max-cudagraph-capture-size {MAX_GRAPHED} -cc.mode=0 -cc.cudagraph_mode=FULL_DECODE_ONLY"
)
LLAMA = {
    "architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 2,
    "hidden_size": 512, "intermediate_size": 64, "vocab_size": 256, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 128, "max_position_embeddings": 1 << 20,
    "torch_dtype": "bfloat16",
}  # fmt: skip


@cache
def _parser():
    return AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())


def engine_args(folder, model, *flags, graphs=FEW_GRAPHS):
    """With `graphs=""`, vLLM compiles and captures as it does by default."""
    (folder / "config.json").write_text(json.dumps(model))
    usual = f"--max-model-len {CONTEXT} --max-num-seqs {MAX_REQUESTS} --skip-tokenizer-init"
    usual += f" --max-num-batched-tokens {CONTEXT} {graphs}"
    words = ["--model", str(folder), *usual.split(), *flags]
    return AsyncEngineArgs.from_cli_args(_parser().parse_args(words))


def resolve(folder, model, *flags, **options):
    return engine_args(folder, model, *flags, **options).create_engine_config()


@cache
def _start_distributed():
    meeting = Path(tempfile.mkdtemp(), "store").as_uri()
    init_distributed_environment(1, 0, meeting, 0, backend="gloo")
    ensure_model_parallel_initialized(1, 1)
    init_workspace_manager(torch.device(DEVICE))


class Batch(NamedTuple):
    lengths: list[int]
    metadata: dict
    slots: dict
    tables: dict
    """By layer name, as `metadata` and `slots` are."""


class Server:
    def __init__(self, config, make_layers, holder=torch.nn.ModuleList):
        self.config, self.device = config, torch.device(DEVICE, 0 if DEVICE == "cuda" else None)
        torch.manual_seed(0)
        with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
            _start_distributed()
            with self.device:
                self.layers = holder(make_layers(config))
        self.worker = object.__new__(resolve_obj_by_qualname(config.parallel_config.worker_cls))
        vars(self.worker).update(
            vllm_config=config, device=self.device, rank=0,
            model_runner=SimpleNamespace(get_model=lambda: self.layers, execute_model=None),
        )  # fmt: skip
        with patch.object(Worker, "load_model"):
            self.worker.load_model()

    def finish_warming_up(self):
        with patch.object(Worker, "compile_or_warm_up_model"):
            self.worker.compile_or_warm_up_model()

    def allocate_caches(self, size=8 << 20):
        """By the calls that the engine's core and its model runner make."""
        config, layers = self.config, self.config.compilation_config.static_forward_context
        with set_current_vllm_config(config):
            current_platform.update_block_size_for_backend(config)
            self.plan = self._plan_caches(size)
            self.groups, self.graphs, sizes = attn_utils.init_attn_backend(
                self.plan, config, self.device
            )
            if OLDEST:
                dtype = config.cache_config.cache_dtype
                attn_utils.init_kv_cache(
                    [], layers, self.plan, self.groups, self.device, dtype, sizes, config
                )
            else:
                groups = [group for each in self.groups for group in each]
                attn_utils.init_kv_cache(
                    layers, self.plan, self.device, sizes, config, attn_groups=groups
                )
        self.page_sizes = sizes
        # A graph reads these where it was captured.
        self._tables = [self._ints(MAX_REQUESTS, -(-CONTEXT // size)) for size in sizes]
        self._slots = self._ints(len(sizes), CONTEXT).long()
        self._lengths, self._starts = self._ints(MAX_REQUESTS), self._ints(MAX_REQUESTS + 1)
        return self

    def _plan_caches(self, size):
        config = self.config
        if OLDEST:
            core.register_all_kvcache_specs(config)
            specs = attn_utils.get_kv_cache_spec(config)
            return core.get_kv_cache_configs(config, [specs], [size])[0]
        layers = attn_utils.get_kv_cache_layer_configs(config)
        layouts = self.worker.get_supported_kv_cache_layouts()
        core.resolve_kv_cache_layout(config, [layouts], [*layers.values()])
        groups = core.get_global_kv_cache_groups(config, [layers])
        if hasattr(core, "plan_kv_cache"):  # From 0.36.
            return core.plan_kv_cache(config, [layers], [size], groups)[1][0]
        return core.get_kv_cache_configs(config, [layers], [size], groups)[0]

    def _ints(self, *shape):
        return torch.zeros(shape, dtype=torch.int32, device=self.device)

    def batch(self, lengths, queries=None, capturing=False, **more):
        """A length of 0 is a graph's padding. Each other request has one query, unless given."""
        queries, count = queries or [min(length, 1) for length in lengths], len(lengths)
        positions = [(r, p) for r, n in enumerate(lengths) for p in range(n - queries[r], n)]
        rows = max(len(positions), count * max(queries) if 0 in queries else 0)
        pages = iter((1 + torch.randperm(self.plan.num_blocks - 1)).tolist())
        self._slots.fill_(-1)
        for table, slots, size in zip(self._tables, self._slots, self.page_sizes, strict=True):
            table.zero_()
            for row, length in zip(table, lengths, strict=False):
                used = [next(pages) for _ in range(0, length, size)]
                row[: len(used)] = torch.tensor(used)
            listed = table.tolist()
            slots[: len(positions)] = torch.tensor(
                [listed[r][p // size] * size + p % size for r, p in positions]
            )
        starts, on_host = torch.tensor([0, *accumulate(queries)]).int(), torch.tensor(lengths).int()
        self._lengths[:count], self._starts[: count + 1] = on_host, starts
        tables, slots = [table[:count] for table in self._tables], self._slots[:, :rows]
        places = [p for _, p in positions] + [0] * (rows - len(positions))
        with set_current_vllm_config(self.config):
            metadata = attn_utils.build_attn_metadata(
                self.groups, count, rows, self._starts[: count + 1], starts, max(queries),
                self._lengths, CONTEXT if capturing else max(lengths), tables, slots, self.plan,
                seq_lens_cpu_upper_bound=on_host, for_cudagraph_capture=capturing,
                positions=torch.tensor(places, device=self.device),
                is_prefilling=torch.tensor(queries) > 1, **more,
            )  # fmt: skip
        names = [group.layer_names for group in self.plan.kv_cache_groups]
        by_layer = (
            {name: item for item, group in zip(items, names, strict=True) for name in group}
            for items in (slots, tables)
        )
        return Batch(lengths, metadata, *by_layer)

    @contextmanager
    def running(self, batch):
        with (
            set_current_vllm_config(self.config),
            set_forward_context(batch.metadata, self.config, slot_mapping=batch.slots),
            torch.inference_mode(),
        ):
            yield


def spy(monkeypatch, owner, name, result=inspect.Parameter.empty):
    """Returns the list of each call's arguments. Given a `result`, the real one is not called."""
    calls, real = [], getattr(owner, name)

    @wraps(real)
    def call(*args, **options):
        calls.append(args)
        return real(*args, **options) if result is inspect.Parameter.empty else result

    monkeypatch.setattr(owner, name, call)
    return calls
