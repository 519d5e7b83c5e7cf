"""The wheel and a git URL, each installed outside the checkout, run `wavefill`."""

import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.helpers import ROOT


@pytest.mark.full
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_the_demo_and_has_its_data(tmp_path, source):
    def run(*command, cwd=tmp_path):
        environment = {
            n: v for n, v in os.environ.items() if n not in ("PYTHONPATH", "TRITON_INTERPRET")
        }
        done = subprocess.run(
            command, cwd=cwd, env=environment | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True,
            text=True, timeout=600, check=False,
        )  # fmt: skip
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    project = tmp_path / "project"
    for name in ("sglang_wavefill", "configs", "scripts"):
        shutil.copytree(ROOT / name, project / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, project)
    author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for words in (("init",), ("add", "."), (*author, "commit", "-m", "test")):
        run("git", *words, cwd=project)
    pip, wanted = (sys.executable, "-m", "pip"), f"git+{project.as_uri()}"
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", project)
        (wanted,) = tmp_path.glob("*.whl")

    # It borrows our dependencies. A path in a .pth file brings no editable install with it.
    venv.create(tmp_path / "env")
    run(*pip, "--python", "env/bin/python", "install", "--no-deps", wanted)
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    shutil.rmtree(project)

    found = run("env/bin/python", "-c", "import sglang_wavefill as w; print(w.__file__)")
    assert Path(found.strip()).is_relative_to(packages)
    assert (packages / "sglang_wavefill/py.typed").is_file()
    run("env/bin/wavefill", "files", "out")
    for file in (*(ROOT / "configs").rglob("*"), ROOT / "scripts/serve"):
        copy = tmp_path / "out" / file.relative_to(ROOT)
        assert os.access(copy, os.X_OK) == os.access(file, os.X_OK), file
        assert file.is_dir() or copy.read_bytes() == file.read_bytes()
    assert "NSPLIT=4: relative error" in run("env/bin/wavefill", "demo")
    assert "from the shipped" in run(
        "env/bin/wavefill", "plan", "--gpu", "h100", "--triton", "3.6.0"
    )
    run("env/bin/wavefill", "ab", "--load", ROOT / "tests/cli/ab_format_1.json", "--out", "report")
    assert "faster" in (tmp_path / "report/report.html").read_text()
