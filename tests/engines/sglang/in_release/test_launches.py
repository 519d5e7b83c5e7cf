"""However a program gives our name to SGLang, we serve or say why not."""

import copy
import pickle
import sys
from importlib import import_module
from unittest import mock

import pytest
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.model_executor import model_runner
from sglang.srt.server_args import ServerArgs

from sglang_wavefill.engines.common.status import publisher
from sglang_wavefill.engines.sglang.compat import SPARE_FIELD
from sglang_wavefill.engines.sglang.flag import is_marked
from sglang_wavefill.errors import Unsupported
from tests.helpers import run_python

from . import engine, launches

pytestmark = pytest.mark.usefixtures("stock_scores")

MODELS = {
    "v4": engine.V4_CONFIG,
    "dsa": {
        "architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v3",
        "num_attention_heads": 16, "kv_lora_rank": 512, "qk_rope_head_dim": 64,
        "index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128,
    },
    "gpt-oss": {"architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss"},
}  # fmt: skip


def fields_of(args):
    """As `dataclasses.asdict` gives them. From 0.5.20 the record is a msgspec struct."""
    names = getattr(args, "__struct_fields__", None) or args.__dataclass_fields__
    return {name: copy.deepcopy(getattr(args, name)) for name in names}


def test_arguments_that_are_resolved_before_plugins_load_are_served(flagged, tmp_path):
    done = run_python(launches.__file__, flagged.model_path, tmp_path / "arguments")
    assert done.returncode == 0, done.stderr
    args = engine.resolved(pickle.loads((tmp_path / "arguments").read_bytes()))
    assert engine.backend_name_in_this_process(args) == "WavefillV4Backend"


@pytest.mark.parametrize("given", ["keywords", "a record", "a resolved record's fields"])
def test_the_embedded_engine_takes_the_name(flagged, given):
    options = {"model_path": flagged.model_path, "device": "cuda", "attention_backend": "wavefill"}
    if given == "a record":
        options = {"server_args": ServerArgs(**options)}
    elif given != "keywords":
        options = fields_of(flagged)
    args = launches.schedulers_arguments(Engine, **options)
    assert engine.backend_name_in_this_process(args) == "WavefillV4Backend"


@pytest.mark.parametrize("model", MODELS)
def test_either_flag_changes_no_other_argument(model, tmp_path):
    def resolve(*flags):
        with engine.on_an_h100():
            args = engine.server_args(tmp_path, "--random-seed=0", *flags, config=MODELS[model])
        names = fields_of(args).keys() - {SPARE_FIELD}
        return is_marked(args), {name: engine.resolved_field(args, name) for name in names}

    marked, stock = resolve()
    assert not marked
    for flag in ("--attention-backend", "--decode-attention-backend"):
        assert resolve(flag, "wavefill") == (True, stock)


def test_a_ray_engine_says_that_it_keeps_stock(flagged, monkeypatch, wavefill_log):
    for name in ("ray", "ray.util", "ray.util.placement_group", "ray.util.scheduling_strategies"):
        monkeypatch.setitem(sys.modules, name, mock.MagicMock())
    ray_engine = import_module("sglang.srt.ray.engine")
    ray_engine.ray.util.get_current_placement_group.side_effect = launches.Launched

    def launch(name, outcome):
        with launches.without_side_effects(), outcome:
            ray_engine.RayEngine(
                model_path=flagged.model_path, device="cuda", attention_backend=name
            )

    launch(None, pytest.raises(launches.Launched))
    assert not wavefill_log()
    launch("wavefill", pytest.raises(launches.Launched))
    assert wavefill_log() == [
        "wavefill: keeping stock attention: SGLang's Ray workers load no plugins"
    ]
    monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", "1")
    launch("wavefill", pytest.raises(Unsupported, match="Ray"))


if hasattr(ServerArgs, "resolve_once"):  # Earlier releases have no such model.

    @pytest.mark.parametrize("strict", [False, True])
    def test_a_model_that_calls_no_factory_says_so(flagged, monkeypatch, strict):
        monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", str(strict))
        monkeypatch.setattr(model_runner, "build_attention_backends", mock.MagicMock())
        runner = mock.MagicMock(server_args=flagged, is_draft_worker=False)
        runner.kv_index_translator = mock.MagicMock(unsafe=True)  # It has an `assert_` method.
        engine.make_runner(flagged)  # It publishes the context that SGLang's method reads.
        if strict:
            with pytest.raises(Unsupported, match="which we do not extend"):
                model_runner.ModelRunner.init_attention_backends(runner)
        else:
            model_runner.ModelRunner.init_attention_backends(runner)
            assert publisher.status.state == "stock"
