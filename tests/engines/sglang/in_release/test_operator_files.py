"""The patches, the recipes and `wavefill check`, against this release."""

import argparse
import re
import runpy
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import sglang
from sglang.srt import plugins
from sglang.srt.server_args import ServerArgs

from sglang_wavefill.cli.main import main
from sglang_wavefill.deploy.command import read_launch
from sglang_wavefill.engines.registry import launch_end
from sglang_wavefill.engines.sglang.args import parse_serve_arguments
from tests.helpers import ROOT

from . import engine

# They are newer than 0.5.17.
NOT_IN_EVERY_RELEASE = {
    *("attn_dp_size", "dsv4_attn_backend", "enable_nvidia_megakernel", "enable_pd_role_switch")
}


def parse_as_sglang(words):
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    return parser.parse_args(words)


def test_the_one_batch_patch_applies_and_loads_plugins_in_each_rank(tmp_path, monkeypatch):
    (patch,) = (
        path
        for path in (ROOT / "patches").glob("*.patch")
        if sglang.__version__ in re.search(r"^Releases: (.*)", path.read_text(), re.M)[1].split()
    )
    target = re.search(r"^\+\+\+ b/(.*)", patch.read_text(), re.M)[1]
    (tmp_path / target).parent.mkdir(parents=True)
    shutil.copy(Path(sglang.__file__).parent.parent / target, tmp_path / target)
    monkeypatch.setattr(plugins, "load_plugins", load := mock.Mock())

    runpy.run_path(str(tmp_path / target), run_name="__mp_main__")
    load.assert_not_called()
    subprocess.run(["patch", "-p1", "--fuzz", "0", "-i", patch], cwd=tmp_path, check=True)
    runpy.run_path(str(tmp_path / target), run_name="__mp_main__")
    load.assert_called_once()


@pytest.mark.parametrize(
    "recipe", sorted((ROOT / "configs").glob("v4-*.env")), ids=lambda p: p.stem
)
def test_a_recipe_is_read_as_sglang_reads_it(recipe):
    launch = read_launch([recipe, ROOT / "scripts/serve"], ["--attention-backend", "wavefill"])
    ours = vars(parse_serve_arguments(launch.words))
    theirs = vars(parse_as_sglang(launch.words[launch_end(launch.words) :]))
    assert theirs["tp_size"] > 1
    for name in ours.keys() & theirs.keys() - {"disaggregation_mode", "json_model_override_args"}:
        assert ours[name] == theirs[name], name
    assert ours.keys() - theirs.keys() <= NOT_IN_EVERY_RELEASE | {"enable_dp_attention"}


def test_check_knows_this_release_and_agrees_with_the_backend(flagged, capsys, monkeypatch):
    assert main(["check", "--gpu", "h100", "--model", flagged.model_path, "--", "--tp", "16"]) == 0
    said = capsys.readouterr().out
    assert f"SGLang {sglang.__version__}\n" in said and "hooks" not in said
    backend = engine.build(engine.make_runner(flagged, heads=4))
    assert "4 heads on each rank" in said
    assert f"{backend.decoder.scratch.nbytes / 2**20:.3g} MiB on each rank" in said
