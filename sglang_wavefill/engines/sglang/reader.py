"""Reads a serve command with SGLang's own parser and config classes, for `wavefill check`."""

import argparse
from pathlib import Path
from typing import NoReturn
from unittest.mock import patch

from sglang_wavefill.engines.common.reader import Question, run
from sglang_wavefill.errors import BadInput
from sglang_wavefill.models.checkpoint import EngineConfig
from sglang_wavefill.models.hf_config import fields_of


class _Parsed(Exception):
    """Carries the parsed arguments out, before SGLang asks the GPU in order to resolve them."""


def parse(question: Question) -> argparse.Namespace:
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import ServerArgs, prepare_server_args

    def stop(args: argparse.Namespace) -> NoReturn:
        raise _Parsed(args)

    load_plugins()  # They add choices, such as our backend's name.
    words = question.arguments
    if question.by_serve:
        from sglang.cli import serve

        kind, words = serve._extract_model_type_override(words)
        if kind not in ("auto", "llm"):
            raise BadInput(f"--model-type {kind} starts another kind of server")
        words, _ = serve._normalize_positional_model_path(words)
    try:
        with patch.object(ServerArgs, "from_cli_args", stop):
            prepare_server_args(words)
    except _Parsed as parsed:
        args: argparse.Namespace = parsed.args[0]
    return args


def read_model(args: argparse.Namespace, path: Path) -> EngineConfig:
    from sglang.srt.configs.model_config import ModelConfig

    model = ModelConfig(
        str(path.parent), trust_remote_code=False, context_length=args.context_length,
        model_override_args=args.json_model_override_args, dtype=args.dtype,
        override_config_file=args.decrypted_config_file, model_impl=args.model_impl,
        model_config_parser=args.model_config_parser, is_embedding=args.is_embedding,
    )  # fmt: skip
    derived = {
        "max_position_embeddings": model.context_len,
        "is_encoder_decoder": model.is_encoder_decoder,
    }
    return EngineConfig(
        path=path, whole=fields_of(model.hf_config), generates=model.is_generation,
        decoder=fields_of(model.hf_text_config) | derived,
    )  # fmt: skip


if __name__ == "__main__":
    run(parse, read_model)
