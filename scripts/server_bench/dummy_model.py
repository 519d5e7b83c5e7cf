"""Writes a model folder for `--load-format dummy`. On PYTHONPATH, it also loads `server_shim`."""

import argparse
import json
import shutil
from pathlib import Path

from models import EAGLE, IN_VLLM, NAMED, Config, named_config, v4_config

DRAFT = "draft"
SHIM = (
    "server_shim",
    "block_variants",
    "exact_attention",
    "host_times",
    "random_caches",
    "sharing_variants",
)
ENTRY_POINTS = """\
[sglang.srt.plugins]
shim = server_shim:register
[vllm.general_plugins]
shim = server_shim:register_in_vllm
"""


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    model = parser.add_mutually_exclusive_group(required=True)
    model.add_argument("--heads", type=int, choices=(8, 16, 32, 64), help="of a V4-Flash rank")
    model.add_argument("--model", choices=NAMED, help="a dense or DSA model instead")
    parser.add_argument("--true-experts", action="store_true", help="V4's 256, for 32 small ones")
    parser.add_argument("--speculate", action="store_true", help="with EAGLE or MTP chain drafts")


def write_model(folder: Path, args: argparse.Namespace, layers: int | None) -> Config:
    if args.model:
        config = named_config(args.model, layers)
        config |= IN_VLLM.get(args.model, {}) if args.engine == "vllm" else {}
    else:
        config = v4_config(args.heads, layers, args.true_experts)
    if args.speculate and args.model in EAGLE:
        (folder / DRAFT).mkdir(parents=True, exist_ok=True)
        draft = config | EAGLE[args.model]
        if args.engine == "vllm":  # It derives the draft's class from the target's.
            draft["architectures"] = config["architectures"]
        (folder / DRAFT / "config.json").write_text(json.dumps(draft))
    elif args.speculate:
        config["num_nextn_predict_layers"] = 1
    write_shim(folder)
    (folder / "config.json").write_text(json.dumps(config))
    return config


def write_shim(folder: Path) -> None:
    """Copy the shim into `folder` with an entry point, so that it is never installed."""
    record = folder / "server_shim-0.dist-info"
    record.mkdir(parents=True, exist_ok=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: server-shim\nVersion: 0\n")
    (record / "entry_points.txt").write_text(ENTRY_POINTS)
    for module in SHIM:
        shutil.copy(Path(__file__).with_name(f"{module}.py"), folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_arguments(parser)
    parser.add_argument("--layers", type=int, help="default: the published model's")
    parser.add_argument("--engine", choices=("sglang", "vllm"), default="sglang")
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    write_model(args.folder, args, args.layers)


if __name__ == "__main__":
    main()
