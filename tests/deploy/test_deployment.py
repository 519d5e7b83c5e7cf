"""The unit, the drop-in, the scripts and the recipes in configs/ and scripts/."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from sglang_wavefill.deploy.command import read_launch
from tests.ab.servers import STAND_IN, free_port
from tests.helpers import ROOT, overlay

FLAG = "--attention-backend wavefill"
UNSERVED = {"SERVE_ARGS": "--enable-deterministic-inference"}


def program(path, body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/usr/bin/env bash\n{body}\n")
    path.chmod(0o755)
    return str(path)


def run(*command, **variables):
    environment = os.environ | variables
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=300, check=False
    )


@pytest.fixture
def installed(tmp_path):
    """configs/, with its paths pointing into the checkout."""
    folder = shutil.copytree(ROOT / "configs", tmp_path / "configs")
    shutil.copy(folder / "v4-flash-h100.env", folder / "serve.env")
    for file in (folder / "sglang.service", folder / "sglang.service.d/wavefill.conf"):
        text = file.read_text().replace("/opt/sglang", str(ROOT / "scripts"))
        file.write_text(text.replace("/etc/sglang", str(folder)))
    return folder


def test_the_serve_script_names_windows_line_ends(tmp_path):
    (tmp_path / "serve.env").write_bytes(b"MODEL=m\r\n")
    done = run(ROOT / "scripts/serve", SERVE_ENV=str(tmp_path / "serve.env"))
    assert done.returncode == 2 and "serve.env has Windows line ends" in done.stderr


@pytest.mark.parametrize("spelt", [str, os.path.relpath])
def test_the_engine_finds_the_tools_of_its_virtual_environment(tmp_path, spelt):
    program(tmp_path / "my venv/ninja", "echo its own ninja")
    # As in a real environment, its Python is a link to one elsewhere.
    (python := tmp_path / "my venv/python").symlink_to(program(tmp_path / "real", "cd /; ninja"))
    done = run(ROOT / "scripts/serve", PYTHON=spelt(python), MODEL="m")
    assert done.stdout == "its own ninja\n"


@pytest.fixture
def start(tmp_path):
    """One start, as the unit makes it, of an engine that fails. Says if systemd would try again."""
    unit = (ROOT / "configs/sglang.service").read_text()
    final = re.search(r"^RestartPreventExitStatus=(.*)", unit, re.MULTILINE)[1].split()
    variables = {
        re.search(r"^Environment=(\w+)=%t/", unit, re.MULTILINE)[1]: str(tmp_path / "attempts"),
        "PYTHON": program(tmp_path / "python", "exit 1"),
        "MODEL": "m",
    }

    def once(**changes):
        return str(run(ROOT / "scripts/serve", **variables | changes).returncode) not in final

    return once


@pytest.mark.parametrize("mistake", [{}, {"MODEL": ""}, {"PYTHON": "/missing/bin/python"}])
def test_a_start_that_always_fails_is_given_up_until_the_next_restart(start, mistake):
    assert [start(**mistake) for _ in range(7)] == [True] * 5 + [False, True]


def test_a_rollback_starts_however_many_starts_have_failed(start):
    assert all(start(WAVEFILL_FLAGS=FLAG) for _ in range(5)) and start(WAVEFILL_FLAGS="")


@pytest.mark.parametrize("file", ["sglang.service", "sglang.service.d/wavefill.conf"])
def test_a_missing_env_file_refuses_the_start(file):
    text = (ROOT / "configs" / file).read_text()
    needed = re.findall(r"^EnvironmentFile=(.*)", text, re.MULTILINE)
    assert needed and needed == re.findall(r"^AssertPathExists=(.*)", text, re.MULTILINE)


def test_systemd_verifies_the_unit_and_its_drop_in(installed):
    def complaints():
        done = run("systemd-analyze", "verify", installed / "sglang.service")
        # It only warns of a key that it does not know.
        return done.returncode or [line for line in done.stderr.splitlines() if "sglang" in line]

    assert not complaints()
    with (installed / "sglang.service.d/wavefill.conf").open("a") as drop_in:
        drop_in.write("Enviroment=A=1\n")
    assert complaints()


def test_the_drop_in_turns_it_on_and_removing_it_rolls_back(installed, wavefill):
    def statuses():
        command = f"check --gpu h100 --unit-file {installed}/sglang.service"
        return [
            wavefill(f"{command} {mode}").status for mode in ("", "--what-if", "--expect-stock")
        ]

    assert statuses() == [0, 0, 1]
    variables = read_launch([installed / "sglang.service"], []).exported
    assert variables["SGLANG_WAVEFILL_CACHE_DIR"] == "/var/cache/wavefill"
    assert "CacheDirectory=wavefill\n" in (installed / "sglang.service.d/wavefill.conf").read_text()
    (installed / "sglang.service.d/wavefill.conf").unlink()
    assert statuses() == [1, 0, 0]


@pytest.mark.parametrize(
    ("variables", "starts", "said"),
    [
        ({}, True, "The check passed"),
        ({"MODEL": "org/not-downloaded-yet"}, True, "The check cannot tell"),
        (UNSERVED | {"SGLANG_WAVEFILL_STRICT": "1"}, False, "The check failed"),
        (UNSERVED, True, "The check failed"),
        ({"SGLANG_WAVEFILL_NSPLIT": "many", "WAVEFILL_FLAGS": ""}, True, ""),
    ],
)
@pytest.mark.full(sample=2)
def test_the_serve_script_stops_only_where_the_server_would(tmp_path, variables, starts, said):
    python = program(
        tmp_path / "python",
        "[ $2 = sglang.launch_server ] && exec echo started\n"
        f'shift 3; exec {sys.executable} -m sglang_wavefill check --gpu h100 "$@"',
    )
    usual = {"PYTHON": python, "MODEL": "llama-3-8b", "WAVEFILL_FLAGS": FLAG}
    done = run(ROOT / "scripts/serve", **usual | variables)
    assert ("started" in done.stdout.split()) == starts == (not done.returncode)
    assert said in done.stdout


@pytest.mark.parametrize(
    ("end", "starts"), [("kill -9 $$", True), ("exit 2", True), ("exit 1", False)]
)
def test_a_check_that_crashes_does_not_keep_the_server_down(tmp_path, end, starts):
    python = program(tmp_path / "python", f"[ $2 = sglang_wavefill ] && {end}; echo started")
    done = run(ROOT / "scripts/serve", PYTHON=python, MODEL="m", WAVEFILL_FLAGS=FLAG)
    assert (done.stdout, done.returncode) == (("started\n", 0) if starts else ("", 1))


def test_the_disaggregated_example_is_consistent(wavefill, monkeypatch):
    example = ROOT / "configs/disaggregated"
    for role, mode in (("prefill", "--expect-stock"), ("decode", "")):
        monkeypatch.setenv("SERVE_ENV", str(example / f"{role}.env"))
        done = wavefill(f"check --gpu h200 {mode} -- {ROOT}/scripts/serve")
        assert done.status == 0 and f"--disaggregation-mode {role}" in done.out, done.err
        port = re.search(r"--port (\d+)", done.out)[1]
        assert f"--{role} http://127.0.0.1:{port} " in (example / "router").read_text()


def test_the_files_are_written_out_but_never_over_an_edit(wavefill, tmp_path):
    assert wavefill("files", tmp_path).status == wavefill("files", tmp_path).status == 0
    assert os.access(tmp_path / "scripts/wait-until-ready", os.X_OK)
    (unit := tmp_path / "configs/sglang.service").write_text("mine")
    assert wavefill("files", tmp_path).status == 2 and unit.read_text() == "mine"


@pytest.mark.full
@pytest.mark.parametrize(
    ("flags", "fault", "status", "said"),
    [
        ("", "", 0, ""),
        (FLAG, "", 0, "wavefill is active"),
        (FLAG, "idle", 0, "idle: a prefill server"),
        (FLAG, "unloaded", 1, "is not using wavefill"),
        (FLAG, "dead", 1, "the server ended before it was ready"),
    ],
)
def test_ready_means_generating_with_the_backend_asked_for(tmp_path, flags, fault, status, said):
    # `python -m sglang.launch_server --model-path M --host H ...` becomes the stand-in.
    python = program(
        tmp_path / "python",
        f'[ $2 = sglang.launch_server ] || exec {sys.executable} "$@"\n'
        f'shift 6; sleep 1; exec {" ".join(STAND_IN)} "$@"',
    )
    as_systemd = "scripts/serve >&2 & MAINPID=$! scripts/wait-until-ready; s=$?; kill $!; exit $s"
    done = run(
        "bash", "-c", f"cd {ROOT}; {as_systemd}", PYTHON=python, MODEL="m", WAVEFILL_FLAGS=flags,
        SERVE_PORT=str(free_port()), SERVE_ARGS=f"--fault={fault} --api-key k",
        SERVE_ATTEMPTS=str(attempts := tmp_path / "attempts"),
    )  # fmt: skip
    assert done.returncode == status and said in done.stdout + done.stderr
    assert attempts.exists() == bool(status)


@pytest.mark.parametrize(("card", "heads"), [("h100", 8), ("rtx-pro-6000", 16)])
def test_a_recipe_passes_its_check_and_gives_ab_valid_options(tmp_path, card, heads):
    parse = "import sys; from sglang_wavefill.cli import main; from sglang_wavefill.ab import setup"
    parse += "; a = main.build_parser().parse_args(); a.words = []; setup.empty_results(a)"
    parse += "; print('port', setup.serve_command_of(a.command).port)"
    program(
        tmp_path / "wavefill",
        f'[ $1 = ab ] && exec {sys.executable} -c "{parse}" "$@"\n'
        f'shift; exec {sys.executable} -m sglang_wavefill check --gpu {card} "$@"',
    )
    done = run(ROOT / f"configs/ab-v4-flash-{card}", PATH=f"{tmp_path}:{os.environ['PATH']}")
    assert done.returncode == 0, done.stderr
    assert f"{heads} heads on each rank" in done.stdout and "port 30000" in done.stdout
    assert "OVERLAP" not in done.stdout


@pytest.fixture
def demo_with_a_gpu(tmp_path):
    """scripts/demo in a copy of the project. Only nvidia-smi claims that there is a GPU."""
    for name in ("configs", "scripts", "sglang_wavefill", "tests"):
        shutil.copytree(ROOT / name, tmp_path / name)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    program(tmp_path / "bin/nvidia-smi", "echo 'GPU 0: a stand-in'")
    return lambda folder: run(
        tmp_path / "scripts/demo", PYTHON=sys.executable, PYTHONPATH=str(folder),
        PATH=f"{tmp_path}/bin:{os.environ['PATH']}", CUDA_VISIBLE_DEVICES="",
    )  # fmt: skip


@pytest.mark.full
def test_the_demo_borrows_an_installed_sglang(demo_with_a_gpu, tmp_path):
    done = demo_with_a_gpu(overlay("sglang-0.5.17"))
    assert done.returncode == 0 and "NSPLIT=4: relative error" in done.stdout, done.stderr
    assert not list(tmp_path.glob(".venv-gpu/lib/*/site-packages/torch"))


def test_the_demo_installs_a_missing_sglang(demo_with_a_gpu, tmp_path):
    (tmp_path / ".venv-gpu").mkdir()
    program(tmp_path / ".venv-gpu/bin/python", 'echo "$@"')  # The real thing is gigabytes.
    install, demo = demo_with_a_gpu(tmp_path / "bin").stdout.splitlines()
    assert install.endswith("--editable .[sglang]") and demo == "-m sglang_wavefill demo"
