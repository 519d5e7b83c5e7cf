"""Write out the systemd unit, serve scripts, Dockerfiles and examples that come with wavefill."""

import argparse
import filecmp
import shutil
from importlib import metadata
from pathlib import Path

from sglang_wavefill.errors import BadInput

SCRIPTS = "scripts/serve", "scripts/wait-until-ready"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", type=Path, help="gets configs/ and scripts/, as in the repository"
    )


def run(args: argparse.Namespace) -> None:
    root = _source_folder()
    sources = [*sorted((root / "configs").rglob("*")), *(root / name for name in SCRIPTS)]
    copies = {args.folder / each.relative_to(root): each for each in sources if each.is_file()}
    for copy, source in copies.items():
        if copy.exists() and not filecmp.cmp(copy, source, shallow=False):
            raise BadInput(f"{copy} exists and differs, so nothing was written: give a new folder")
    for copy, source in copies.items():
        if not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, copy)
            copy.chmod(0o755 if source.read_bytes().startswith(b"#!") else 0o644)
        print(copy)


def _source_folder() -> Path:
    """Return the checkout, or else the folder in which pip put the wheel's data."""
    beside = Path(__file__).parents[2]
    if (beside / SCRIPTS[0]).is_file() and (beside / "pyproject.toml").is_file():
        return beside
    recorded = (each for each in metadata.files("sglang-wavefill") or () if each.match(SCRIPTS[0]))
    # `pip install --target` moves the data beside the package, and does not record that.
    for root in (
        *(Path(str(each.locate())).parents[1] for each in recorded),
        beside / "share/wavefill",
    ):
        if (root / SCRIPTS[0]).is_file():
            return root
    raise BadInput("this install lacks its deployment files: install the wheel again with pip")
