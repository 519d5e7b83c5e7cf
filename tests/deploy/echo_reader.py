"""Stands in for an engine's reader. It answers with its own variables, or breaks if asked to."""

import argparse
import os

from sglang_wavefill.engines.common.reader import run


def parse(question):
    print("a line of the engine's log")
    if "--break" in question.arguments:
        raise ImportError(f"cannot start with {question.arguments[-1]}")
    return argparse.Namespace(model_path=None, **os.environ)


if __name__ == "__main__":
    run(parse, None)
