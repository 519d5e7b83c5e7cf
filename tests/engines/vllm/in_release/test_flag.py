"""Discovery, and the flag on vLLM's own command line."""

import os
import pickle
from importlib import metadata

import pytest
import vllm
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from sglang_wavefill.engines.vllm import plugin, support
from sglang_wavefill.errors import BadInput
from tests.helpers import run_python

from . import engine

SPELLINGS = [
    *(["--attention-backend", name] for name in ("wavefill", "WAVEFILL", "CUSTOM", "custom")),
    ["--attention-config", '{"backend": "CUSTOM"}'],
    *([["-ac.backend=wavefill"]] * (not engine.OLDEST)),
]


def test_this_is_the_expected_release():
    assert vllm.__version__ == os.environ.get("EXPECTED_VLLM", vllm.__version__)
    assert vllm.__version__ in support.TESTED_RELEASES


def test_a_new_process_finds_the_plugin_and_loads_no_kernel():
    code = (
        "import sys; from vllm.plugins import load_general_plugins; load_general_plugins()\n"
        "from vllm.v1.attention.backends.registry import AttentionBackendEnum as E\n"
        "print(E.CUSTOM.get_path(), 'WAVEFILL' in E.__members__)\n"
        "print('sglang_wavefill.ops.common' in sys.modules)"
    )
    done = run_python("-c", code)
    assert done.stdout.split()[-3:] == [plugin.ALIAS, str(not engine.OLDEST), "False"], done.stderr
    assert metadata.entry_points(group="vllm.general_plugins", name=plugin.NAME)


@pytest.mark.parametrize("flags", SPELLINGS, ids=" ".join)
def test_the_flag_leaves_the_choice_of_backend_to_vllm(tmp_path, flags):
    args = engine.engine_args(tmp_path, engine.LLAMA, *flags)
    for _ in range(2):  # The arguments keep their flag.
        config = args.create_engine_config()
        assert config.attention_config.backend is None
        assert config.parallel_config.worker_cls == plugin.WORKER
    # Another API server gets them before it has loaded any plugin.
    assert plugin.ALIAS.encode() not in pickle.dumps(args.attention_config)


@pytest.mark.parametrize("flags", [[], ["--attention-backend", "TRITON_ATTN"]])
def test_without_the_flag_nothing_changes(tmp_path, monkeypatch, wavefill_log, flags):
    monkeypatch.setenv("SGLANG_WAVEFILL_NSPLIT", "not read")
    config = engine.resolve(tmp_path, engine.LLAMA, *flags)
    assert config.parallel_config.worker_cls in support.STOCK_WORKERS
    assert getattr(config.attention_config.backend, "name", None) == next(iter(flags[1:]), None)
    assert not wavefill_log()


def test_another_plugins_custom_backend_stays_its_own(tmp_path):
    engine.engine_args(tmp_path, engine.LLAMA)
    register_backend(AttentionBackendEnum.CUSTOM, "their.Backend")
    try:
        plugin.register()
        theirs = engine.resolve(tmp_path, engine.LLAMA, "--attention-backend", "CUSTOM")
        assert theirs.attention_config.backend.get_path() == "their.Backend"
        ours = engine.resolve(tmp_path, engine.LLAMA, "--attention-backend", "wavefill")
        assert ours.parallel_config.worker_cls == plugin.WORKER
    finally:
        register_backend(AttentionBackendEnum.CUSTOM, plugin.ALIAS)


def test_two_names_are_refused_as_vllm_refuses_them(tmp_path):
    with pytest.raises(ValueError, match="mutually exclusive"):
        engine.resolve(tmp_path, engine.LLAMA, *engine.FLAG, "-ac.backend=TRITON_ATTN")


def test_our_name_for_one_kind_of_layer_is_refused(tmp_path):
    config = engine.resolve(tmp_path, engine.LLAMA, "-ac.backend_per_kind.full_attention=CUSTOM")
    named = config.attention_config.backend_per_kind["full_attention"].get_class()
    assert "for a whole server" in named.validate_configuration(head_size=128)[0]


def test_a_bad_setting_stops_start_up_before_any_worker(tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_WAVEFILL_NSPLITS", "4")
    with pytest.raises(BadInput, match="did you mean SGLANG_WAVEFILL_NSPLIT"):
        engine.resolve(tmp_path, engine.LLAMA, *engine.FLAG)


def test_rays_workers_get_the_settings(tmp_path, monkeypatch):
    from vllm.ray.ray_env import get_env_vars_to_copy

    monkeypatch.setenv(plugin.RAY_PREFIXES, "THEIRS_")
    for name in ("SGLANG_WAVEFILL_STRICT", "THEIRS_TOO"):
        monkeypatch.setenv(name, "1")
    engine.resolve(tmp_path, engine.LLAMA, *engine.FLAG)
    assert {"SGLANG_WAVEFILL_STRICT", "THEIRS_TOO"} <= get_env_vars_to_copy()
