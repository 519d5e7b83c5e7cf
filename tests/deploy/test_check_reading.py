"""How `wavefill check` reads arguments and models with no engine, and how it asks one."""

import argparse
import json
import sys
from pathlib import Path

import pytest
from transformers import AutoConfig

from sglang_wavefill.deploy import arguments, ask_engine
from sglang_wavefill.deploy.launch import CALLER, Launch, Variable
from sglang_wavefill.engines.common.reader import Question, answer
from sglang_wavefill.engines.registry import ENGINES, Engine

from .asking import REMOTE, model_in
from .test_check import LLAMA, check  # noqa: F401

FLAG = "--attention-backend wavefill"
QWEN = LLAMA | {"model_type": "qwen3", "sliding_window": 1_024, "num_hidden_layers": 6}
GROK = LLAMA | {"architectures": ["Grok1ForCausalLM"], "attn_temperature_len": 1_024}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("config", "verdict", "said"),
    [
        ({"model_type": "internvl_chat", "llm_config": LLAMA}, "passes", "32/8x128 on"),
        ({"model_type": "qwen2_5_omni", "thinker_config": {"text_config": LLAMA}}, "passes", "32/"),
        (QWEN, "passes", "32/8x128 on"),
        (QWEN | {"use_sliding_window": True, "max_window_layers": 4}, "passes", "and 32/8x128 wi"),
        (GROK, "fails", "a temperature"),
        (LLAMA | {"cross_attention_layers": [3]}, "fails", "encoder-decoder"),
        (LLAMA | {"architectures": ["NewForCausalLM"], "head_dim": 72}, "cannot tell", "NewFor"),
        ({"model_type": "llava", "text_config": LLAMA | REMOTE}, "cannot tell", "layers of remote"),
        (LLAMA | {"layer_types": ["full_attention"]}, "cannot tell", "transformers refuses"),
        (QWEN | {"num_hidden_layers": 10**12}, "cannot tell", "more than 4096 layers"),
    ],
)  # fmt: skip
def test_a_model(check, wavefill, tmp_path, engine, config, verdict, said):  # noqa: F811
    found = check(f"--gpu h100 -- {engine} serve {model_in(tmp_path, config)} {FLAG}")
    assert found["verdict"] == verdict and said in json.dumps(found)
    assert not (tmp_path / "ran").exists()
    plan = wavefill("plan --gpu h100 --batch 1 --json --model", tmp_path)
    if verdict == "fails":
        assert said in plan.err
    elif verdict == "passes":
        planned = {each["layer"] for each in json.loads(plan.out)}
        assert planned == {each["layer"] for each in found["layers"]}


def test_without_transformers_a_window_is_not_guessed(check, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert check(f"--gpu h100 --model {model_in(tmp_path, LLAMA)}")["ok"]
    found = check(f"--gpu h100 --model {model_in(tmp_path, QWEN)}")
    assert found["verdict"] == "cannot tell" and "which layers" in found["problems"][0]


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("sglang serve llama-3-8b --mem-fraction-static 0.8 --random-seed -1", None),
        ("sglang serve llama-3-8b --new-option=secret", "--new-option does"),
        ("vllm serve llama-3-8b --gpu_memory_utilization=0.8 --eplb-config.a 1", None),
        ("vllm serve llama-3-8b --kv-cache-dtype-skip-layers 0", "--kv-cache-dtype-skip-layers"),
        ("vllm serve llama-3-8b --hf-overrides.head_dim 72", "--hf-overrides"),
    ],
)
def test_an_option_that_we_do_not_know(check, wavefill, words, named):  # noqa: F811
    found = check(f"--gpu h100 -- {words} {FLAG}")
    assert found["verdict"] == ("cannot tell" if named else "passes")
    assert (named or "") in str(found["problems"]) and "secret" not in str(found)
    assert wavefill(f"check --gpu h100 --at-start -- {words} {FLAG}").status == 0
    assert wavefill(f"check --expect-stock -- {words}").status == 0


@pytest.fixture
def echoing_engine(monkeypatch, tmp_path):
    (launcher := tmp_path / "bin/vllm").parent.mkdir()
    launcher.symlink_to(Path(sys.executable).with_name("pytest"))
    monkeypatch.setenv("PATH", str(launcher.parent))
    monkeypatch.setattr(Engine, "reader", "tests.deploy.echo_reader")
    monkeypatch.setattr(ask_engine, "find_spec", bool)
    monkeypatch.setattr(ask_engine, "installed_release", bool)


def launch_of(command, **variables):
    return Launch(command.split(), {n: Variable(text, CALLER) for n, text in variables.items()})


def test_the_subprocess_has_no_gpu_no_network_and_none_of_the_servers_paths(echoing_engine):
    given = {"CUDA_VISIBLE_DEVICES": "0", "HF_HUB_OFFLINE": "0", "HF_HOME": "/hf", "VLLM_A": "1"}
    paths = dict.fromkeys(("PYTHONSTARTUP", "VLLM_A_PATH"), "/theirs")
    question = Question(
        arguments=[], by_serve=True, folder="/", wanted=[*given, *paths, "HF_HUB_CACHE"]
    )
    seen = ask_engine.ask_engine(ENGINES["vllm"], launch_of("", **given | paths), question, 60)
    expected = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": "/hf/hub"}
    assert seen.arguments.items() >= (expected | {"VLLM_A": "1"}).items()
    assert "/theirs" not in seen.arguments.values()


@pytest.mark.parametrize(("seconds", "said"), [(60, "start with REDACTED"), (0, "in 0 s")])
def test_an_engine_that_breaks_or_is_slow_never_stops_a_start(
    echoing_engine, wavefill, monkeypatch, seconds, said
):
    monkeypatch.setattr(arguments, "TIME_LIMIT_AT_START_S", seconds)
    done = wavefill(f"check --at-start -- vllm serve m {FLAG} --break --hf-token secret")
    assert done.status == 0 and "cannot tell" in done.out and said in done.err


@pytest.mark.parametrize(
    ("words", "asked"),
    [
        (f"--at-start -- {sys.executable} -m sglang.launch_server --model llama-3-8b {FLAG}", True),
        (f"-- /elsewhere/python -m sglang.launch_server --model llama-3-8b {FLAG}", False),
        (f"-- docker run vllm/vllm-openai llama-3-8b {FLAG}", False),
        (f"-- env PYTHONPATH=/a/checkout vllm serve llama-3-8b {FLAG}", False),
        (f"--at-start -- env PATH=/elsewhere vllm serve llama-3-8b {FLAG}", False),
        ("--at-start -- vllm serve llama-3-8b", False),
        ("--at-start -- vllm serve llama-3-8b --config c.yaml", True),
        ("--model llama-3-8b", False),
    ],
    ids=lambda each: str(each)[-40:],
)
def test_only_the_servers_own_engine_is_asked_and_only_at_need(
    echoing_engine, wavefill, monkeypatch, words, asked
):
    monkeypatch.setattr(arguments, "TIME_LIMIT_AT_START_S", 0)
    monkeypatch.setattr(arguments, "TIME_LIMIT_S", 0)
    done = wavefill(f"check --gpu h100 {words}")
    assert done.status == 0 and ("did not read the command" in done.err) == asked


def test_an_engine_that_trusts_a_model_anyway_runs_none_of_its_code(tmp_path):
    args = argparse.Namespace(model_path=str(model_in(tmp_path, REMOTE)), revision=None)
    found = answer(
        Question(arguments=[], by_serve=True, folder=".", wanted=[]),
        parse=lambda _: args,
        read_model=lambda _, path: AutoConfig.from_pretrained(path.parent, trust_remote_code=True),
    )
    assert "needs trust_remote_code" in found.config_error and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("checkout", "path"), [("sglang", ""), ("python/sglang", "python")])
def test_a_checkout_that_the_server_imports_is_not_the_installed_engine(
    echoing_engine, tmp_path, monkeypatch, checkout, path
):
    monkeypatch.setenv("PYTHONPATH", path)
    launch = Launch([], {"PYTHONPATH": Variable(path, CALLER)}, folder=str(tmp_path))
    assert ask_engine.has_engine(ENGINES["sglang"], launch)
    (tmp_path / checkout).mkdir(parents=True)
    (tmp_path / checkout / "__init__.py").touch()
    assert not ask_engine.has_engine(ENGINES["sglang"], launch)


@pytest.mark.parametrize(
    ("refusal", "shown"),
    [
        ("unrecognized arguments: --api-kye secret", "unrecognized arguments: --api-kye REDACTED"),
        ("no role [type=value_error, input_value={'key': 'secret'}, input_type=dict]", "no role"),
    ],
)
def test_a_refusal_does_not_show_a_key_that_no_argument_holds(refusal, shown):
    assert arguments._quoted(refusal, ["--config", "c.yaml"]) == shown
