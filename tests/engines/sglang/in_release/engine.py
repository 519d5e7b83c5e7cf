"""The engine's own arguments, runner, pool and metadata, set up on a CPU."""

import argparse
import json
from types import SimpleNamespace
from unittest import mock

import torch
from sglang.srt.plugins import load_plugins

load_plugins()  # As every SGLang process does, before it touches the rest.

from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS  # noqa: E402
from sglang.srt.layers.attention.deepseek_v4_backend import DSV4AttnMetadata  # noqa: E402
from sglang.srt.layers.radix_attention import RadixAttention  # noqa: E402
from sglang.srt.model_executor.forward_batch_info import ForwardMode  # noqa: E402
from sglang.srt.server_args import ServerArgs  # noqa: E402
from sglang.test.kits.attention_unittest.attention_methods import dsv4_attention as kit  # noqa: E402

from tests.helpers import ROOT  # noqa: E402

RATIOS = [0, 4, 128]
INDEX_HEADS = 4
V4_CONFIG = json.loads((ROOT / "scripts/server_bench/v4_flash_small_experts.json").read_text())


def server_args(folder, *flags, config=V4_CONFIG):
    (folder / "config.json").write_text(json.dumps(config))
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    words = ["--model-path", str(folder), "--device", "cuda", "--skip-tokenizer-init", *flags]
    return resolved(ServerArgs.from_cli_args(parser.parse_args(words)))


def resolved(args):
    if hasattr(args, "resolve_once"):
        args.resolve_once()
    return args


def resolved_field(args, name):
    if hasattr(args, "resolve_once"):
        from sglang.srt.arg_groups.overrides import resolved_view

        args = resolved_view(args)
    return getattr(args, name)


def make_runner(args, heads=4, drafts=0, ratios=RATIOS):
    mode = ForwardMode.TARGET_VERIFY if drafts else ForwardMode.DECODE
    runner = kit.MockDSV4ModelRunner(
        case=kit.DSV4AttentionCase("wavefill", "dsv4", mode, heads, 256, (1,) * 3, (drafts,) * 3),
        model_config=kit.TinyDSV4ModelConfig(
            num_heads=heads, context_len=1024, compression_ratios=ratios
        ),
        dtype=torch.bfloat16,
        device="cpu",
        max_context_len=1024,
        swa_size=1024,
        compression_ratios=ratios,
    )
    runner.server_args, runner.model_config.hf_text_config.index_n_heads = args, INDEX_HEADS
    return runner


def on_an_h100():
    return mock.patch("torch.cuda.get_device_capability", return_value=(9, 0))


def build(runner):
    with on_an_h100():  # 0.5.21 asks.
        return ATTENTION_BACKENDS["dsv4"](runner)


def backend_name_in_this_process(args):
    return type(build(make_runner(args))).__name__


def attention_layer(layer_id, heads=4):
    return RadixAttention(heads, 512, 512**-0.5, num_kv_heads=1, layer_id=layer_id)


def forward_batch(mode="DECODE"):
    return SimpleNamespace(forward_mode=ForwardMode[mode])


def set_metadata(backend, **lists):
    """Filled by hand: the engine's own builder needs FlashMLA and DeepGEMM."""
    metadata = object.__new__(DSV4AttnMetadata)
    for name, values in lists.items():
        assert name in DSV4AttnMetadata.__annotations__
        setattr(metadata, name, values)
    backend.forward_metadata = SimpleNamespace(core_attn_metadata=metadata)


def overriding(real, **changes):
    """The engine's records refuse writes. Each name must be one that the record has."""

    class Changed(SimpleNamespace):
        def __getattr__(self, name):
            return getattr(real, name)

    assert all(hasattr(real, name) for name in changes)
    return Changed(**changes)
