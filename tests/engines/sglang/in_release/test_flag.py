import multiprocessing
import os

import pytest
import sglang

from sglang_wavefill.engines.sglang import plugin
from sglang_wavefill.errors import BadInput

from . import engine


def test_this_is_the_release_that_was_asked_for():
    assert sglang.__version__ == os.environ["EXPECTED_SGLANG"]


def test_the_flag_leaves_the_engines_own_choices(flagged, tmp_path):
    stock = engine.server_args(tmp_path)
    assert engine.resolved_field(flagged, "attention_backend") == "dsv4"
    for name in ("decode_attention_backend", "page_size", "kv_cache_dtype"):
        assert engine.resolved_field(flagged, name) == engine.resolved_field(stock, name)


def test_the_flag_selects_our_class_in_a_spawned_process(flagged):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(engine.backend_name_in_this_process, [flagged]) == "WavefillV4Backend"


def test_without_the_flag_nothing_changes(tmp_path, monkeypatch, wavefill_log):
    monkeypatch.setenv("SGLANG_WAVEFILL_NSPLIT", "nonsense")
    args = engine.server_args(tmp_path)
    assert engine.backend_name_in_this_process(args) == "DeepseekV4AttnBackend"
    assert wavefill_log() == []


def test_the_decode_flag_is_the_same_alias(tmp_path):
    args = engine.server_args(tmp_path, "--decode-attention-backend", "wavefill")
    assert engine.resolved_field(args, "decode_attention_backend") in (None, "dsv4")
    assert getattr(args, plugin.MARK)


def test_the_prefill_flag_is_refused(tmp_path):
    with pytest.raises(BadInput, match="does not serve prefill"):
        engine.server_args(tmp_path, "--prefill-attention-backend", "wavefill")


@pytest.mark.parametrize("name", ["SGLANG_WAVEFILL_NSPLIT", "SGLANG_WAVEFILL_NSPLITS"])
def test_a_bad_setting_stops_the_launcher(name, tmp_path, monkeypatch):
    monkeypatch.setenv(name, "-1")
    with pytest.raises(BadInput, match=name):
        engine.server_args(tmp_path, "--attention-backend", "wavefill")


# SGLang 1.0 dropped the older name.
@pytest.mark.parametrize("name", ["dsv4", "compressed"][: 1 if sglang.__version__ >= "1" else 2])
def test_naming_v4s_own_decode_backend_changes_nothing(name, tmp_path):
    flags = ("--attention-backend", "wavefill", "--decode-attention-backend", name)
    assert getattr(engine.server_args(tmp_path, *flags), plugin.MARK)
