"""Asks the installed engine how it reads a command, in a subprocess with no network and no GPU."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from sglang_wavefill.engines.common.args import UNKNOWN, installed_release
from sglang_wavefill.engines.common.reader import Answer, Question
from sglang_wavefill.engines.registry import Engine
from sglang_wavefill.errors import CannotTell
from sglang_wavefill.models.checkpoint import hub_cache

from .launch import Launch

TIME_LIMIT_S, TIME_LIMIT_AT_START_S = 180, 45
ISOLATION = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "TRANSFORMERS_OFFLINE": "1"}
ISOLATION |= {"SGLANG_USE_MODELSCOPE": "0", "VLLM_USE_MODELSCOPE": "0"}
# The subprocess gets the server's switches, but none of its paths. With those it could run a user's
# files, or leave files of ours in the server's caches.
ENGINE_SWITCH = re.compile(r"(SGLANG|VLLM)_(?!.*(DIR|ROOT|PATH|FILE|PACKAGE|FOLDER))\w+")


class NoAnswer(Exception):
    """The subprocess broke. The message is its last line, and may quote an argument."""


def has_engine(engine: Engine, launch: Launch) -> bool:
    """Return whether the engine is installed beside us, with no other copy in `launch`'s way."""
    if launch.mounts is not None or not (find_spec(engine.name) and installed_release(engine.name)):
        return False
    if (path := launch.exported.get("PYTHONPATH", "")) not in ("", os.environ.get("PYTHONPATH")):
        return False
    # The subprocess starts in another folder, so it would miss a checkout in the server's.
    nearby = (entry for entry in ("", *path.split(os.pathsep)) if not os.path.isabs(entry))
    checkouts = (Path(launch.folder, each, engine.name, "__init__.py") for each in nearby)
    return not any(map(os.path.isfile, checkouts))


def ask_engine(engine: Engine, launch: Launch, question: Question, seconds: float) -> Answer:
    """Return the engine's answer. Raises `CannotTell` after `seconds`, or else `NoAnswer`."""
    servers = {name: text for name, text in launch.exported.items() if UNKNOWN not in text}
    environment = {n: text for n, text in os.environ.items() if not ENGINE_SWITCH.fullmatch(n)}
    environment |= {n: text for n, text in servers.items() if ENGINE_SWITCH.fullmatch(n)}
    environment["HF_HUB_CACHE"] = str(hub_cache(launch.exported)).replace(UNKNOWN, "?")
    with subprocess.Popen(
        [sys.executable, "-m", engine.reader], env=environment | ISOLATION,
        cwd=Path(__file__).parents[2],  # Python imports from here, so it must not be the user's.
        stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE,
        encoding="utf-8", errors="replace", start_new_session=True,
    ) as process:  # fmt: skip
        try:
            out, log = process.communicate(question.model_dump_json(), timeout=seconds)
        except subprocess.TimeoutExpired:
            raise CannotTell(f"{engine.title} did not read the command in {seconds} s") from None
        finally:
            with suppress(ProcessLookupError):  # vLLM starts a subprocess of its own.
                os.killpg(process.pid, signal.SIGKILL)
    if process.returncode or not out:
        raise NoAnswer(log.strip().rpartition("\n")[2] or f"exit status {process.returncode}")
    return Answer.model_validate_json(out)
