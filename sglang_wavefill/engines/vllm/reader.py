"""Reads a serve command with vLLM's own parser and config classes, for `wavefill check`."""

import argparse
from pathlib import Path

from sglang_wavefill.engines.common.reader import Question, run
from sglang_wavefill.models.checkpoint import EngineConfig
from sglang_wavefill.models.hf_config import fields_of


def parse(question: Question) -> argparse.Namespace:
    from vllm import platforms

    if platforms.current_platform.is_unspecified():  # The parser's defaults need some device.
        from vllm.platforms.cpu import CpuPlatform

        platforms.current_platform = CpuPlatform()
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    top = FlexibleArgumentParser()
    serve = ServeSubcommand().subparser_init(top.add_subparsers())
    args: argparse.Namespace
    if question.by_serve:
        args = top.parse_args(["serve", *question.arguments])
        args.model = args.model_tag or args.model
    else:
        args = serve.parse_args(question.arguments)
    args.model_path = args.model
    if args.max_model_len == -1:  # It means as much as fits, up to the model's own limit.
        args.max_model_len = None
    return args


def read_model(args: argparse.Namespace, path: Path) -> EngineConfig:
    from vllm.engine.arg_utils import AsyncEngineArgs

    local = {
        "model": str(path.parent), "hf_config_path": None, "tokenizer": None,
        "skip_tokenizer_init": True, "trust_remote_code": False,
    }  # fmt: skip
    engine_args = AsyncEngineArgs.from_cli_args(argparse.Namespace(**vars(args) | local))
    model = engine_args.create_model_config()
    derived = {
        "max_position_embeddings": model.max_model_len,
        "is_encoder_decoder": model.is_encoder_decoder,
        "is_diffusion": model.is_diffusion,
        "is_mm_prefix_lm": model.is_mm_prefix_lm,
        "rswa_window": model.rswa_window,
    }
    if model.disable_sliding_window:
        derived["sliding_window"] = None
    return EngineConfig(
        path=path, whole=fields_of(model.hf_config), generates=model.runner_type == "generate",
        decoder=fields_of(model.hf_text_config) | derived,
    )  # fmt: skip


if __name__ == "__main__":
    run(parse, read_model)
