"""What we cannot serve keeps stock with one warning that says why, or stops under STRICT."""

import sys
from types import SimpleNamespace

import pytest
import sglang
import torch
from sglang.srt.layers.attention.deepseek_v4_backend import DeepseekV4AttnBackend

from sglang_wavefill.engines.sglang import plugin
from sglang_wavefill.engines.sglang.backends.v4 import HOOK_METHOD
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.common import device
from sglang_wavefill.ops.sparse import decoder, selftest

from . import engine

pytestmark = pytest.mark.usefixtures("stock_scores")


def with_arguments(runner, **changes):
    runner.server_args = engine.overriding(runner.server_args, **changes)


def an_a100(runner, patch):
    card = SimpleNamespace(name="A100", major=8, minor=0)
    patch.setattr(device, "INTERPRETED", False)
    patch.setattr(device, "_query_gpu", lambda _: device.gpu_of(card, gigabytes_per_second=2000))


def another_ratio(runner, patch):
    layers = runner.token_to_kv_pool.layer_mapping
    layers[1] = layers[1]._replace(compress_ratio=8)


def a_kernel_that_writes_nothing(runner, patch):
    patch.setattr(decoder, "check_configs", selftest.check_configs)
    patch.setattr(selftest, "launch_sparse", lambda *_, **__: [None])


CAUSES = {
    "A100 is sm80": an_a100,
    r"compress ratio \[8\]": another_ratio,
    "layout is uniform FP8": lambda r, p: p.setattr(
        r.token_to_kv_pool, "uniform_fp8", True, raising=False
    ),
    "torch.float16": lambda r, p: p.setattr(r, "dtype", torch.float16),
    "256 heads": lambda r, p: p.setattr(r.model_config, "num_attention_heads", 256),
    "deterministic": lambda r, p: with_arguments(r, enable_deterministic_inference=True),
    "lacks store_cache": lambda r, p: p.delattr(DeepseekV4AttnBackend, "store_cache"),
    "other arguments": lambda r, p: p.setattr(
        DeepseekV4AttnBackend, HOOK_METHOD, lambda self, x: x
    ),
    "lacks a hook.*get_extra_key_page_size": lambda r, p: p.delattr(
        type(r.token_to_kv_pool), "get_extra_key_page_size"
    ),
    "failed the start-up check": a_kernel_that_writes_nothing,
}


@pytest.fixture(autouse=True)
def forget_the_card():
    device.describe_gpu.cache_clear()
    yield
    device.describe_gpu.cache_clear()


@pytest.mark.parametrize("reason", CAUSES)
def test_stock_is_kept_loudly(reason, flagged, monkeypatch, wavefill_log):
    runner = engine.make_runner(flagged)
    CAUSES[reason](runner, monkeypatch)
    # Two-batch overlap builds three backends.
    assert {type(engine.build(runner)) for _ in range(3)} == {DeepseekV4AttnBackend}
    (warning,) = wavefill_log()
    monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", "1")
    with pytest.raises(Unsupported, match=reason) as stop:
        engine.build(runner)
    assert str(stop.value).endswith(warning.removeprefix("wavefill: keeping stock attention:"))


def test_a_prefill_server_is_idle_even_under_strict(flagged, monkeypatch, wavefill_log):
    monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", "1")
    runner = engine.make_runner(flagged)
    with_arguments(runner, disaggregation_mode="prefill")
    assert type(engine.build(runner)) is DeepseekV4AttnBackend
    assert wavefill_log() == ["wavefill idle: a prefill server does not decode"]


def test_an_untested_release_is_served_with_a_warning(flagged, monkeypatch, wavefill_log):
    monkeypatch.setattr(sglang, "__version__", "9.9")
    assert engine.backend_name_in_this_process(flagged) == "WavefillV4Backend"
    assert "SGLang 9.9 is untested" in wavefill_log()[1]  # The block's warning comes first.


def test_ray_keeps_stock_because_its_workers_load_no_plugins(tmp_path, monkeypatch, wavefill_log):
    flags = ("--attention-backend", "wavefill", "--use-ray")
    assert (
        engine.resolved_field(engine.server_args(tmp_path, *flags), "attention_backend") == "dsv4"
    )
    (warning,) = wavefill_log()
    assert "Ray" in warning
    monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", "1")
    with pytest.raises(Unsupported, match="Ray"):
        engine.server_args(tmp_path, *flags)


def test_a_missing_registry_is_reported_to_those_who_give_the_flag(
    tmp_path, monkeypatch, wavefill_log
):
    monkeypatch.setitem(sys.modules, "sglang.srt.layers.attention.attention_registry", None)
    monkeypatch.setattr(plugin, "_obstacle", None)
    monkeypatch.setattr(plugin, "_hook_arguments", lambda _: None)  # They are hooked already.
    plugin.register()

    def resolve(*flags):
        return engine.resolved_field(engine.server_args(tmp_path, *flags), "attention_backend")

    assert resolve() == "dsv4" and not wavefill_log()
    assert resolve("--attention-backend", "wavefill") == "dsv4"
    (warning,) = wavefill_log()
    assert "keeping stock" in warning and "attention_registry" in warning
    monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", "1")
    with pytest.raises(Unsupported, match="attention_registry"):
        resolve("--attention-backend", "wavefill")


def test_a_missing_argument_hook_is_reported_as_the_plugin_loads(monkeypatch, wavefill_log):
    monkeypatch.setitem(sys.modules, "sglang.srt.plugins.hook_registry", None)
    monkeypatch.setattr(plugin, "_wrap_factories", lambda: None)
    monkeypatch.setattr(sys, "argv", ["launch_server", "--attention-backend=wavefill"])
    plugin.register()
    (warning,) = wavefill_log()
    assert "keeping stock" in warning and "hook_registry" in warning
    monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", "1")
    with pytest.raises(SystemExit, match="STRICT"):
        plugin.register()
