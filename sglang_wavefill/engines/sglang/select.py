"""Chooses between our backend and the stock one, for a server that was asked for wavefill."""

import time
from typing import Any

import sglang

from sglang_wavefill.engines.common.block.start import decline_block
from sglang_wavefill.engines.common.fallback import fall_back
from sglang_wavefill.engines.common.hooks import missing_hook
from sglang_wavefill.engines.common.report import BackendInfo, report_start
from sglang_wavefill.engines.common.status import publisher
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.settings import Settings, load_settings

from .compat import backend_names
from .publish import follow_role, publish_status, set_role
from .support import DSA_NAMES, TESTED_RELEASES, never_decodes, require_served_mode


def choose_backend(name: str, stock: Any, runner: Any, started: float) -> Any:
    """Return our backend for this runner, or else `stock`, and log why.

    `stock` is what SGLang's factory `name` has just built. `started` is the `time.monotonic()` from
    which our start-up is timed.
    """
    if runner.is_draft_worker:
        return stock  # Only the target's steps are ours.
    publish_status(runner.server_args.enable_metrics)
    if never_decodes(runner.server_args):
        set_role("prefill")
        return stock
    settings = load_settings()
    try:
        if name != "dsv4" and _only_prefills(name, runner):
            return stock
        require_served_mode(runner.server_args)
        backend, backend_info = _build(name, stock, runner, settings)
    except Unsupported as error:
        fall_back(str(error), settings)
    except (ImportError, AttributeError) as error:
        fall_back(missing_hook("SGLang", error), settings)
    else:
        release, seconds = sglang.__version__, time.monotonic() - started
        tested = release in TESTED_RELEASES
        report_start(
            f"SGLang {release}", backend.decoder, backend_info, settings, seconds, tested=tested
        )
        follow_role(runner.server_args)
        return backend
    if name == "dsv4":
        decline_block()
    return stock


def report_if_no_backend(runner: Any) -> None:
    """Report a fallback if the runner's backend came from no factory, as a Mamba model's does."""
    if not runner.is_draft_worker and publisher.status.state == "silent":
        publish_status(runner.server_args.enable_metrics)
        reason = f"SGLang chose {type(runner.attn_backend).__name__}, which we do not extend"
        fall_back(reason, load_settings())


def _only_prefills(name: str, runner: Any) -> bool:
    """Return whether factory `name` builds a backend for prefill alone.

    SGLang calls a factory for each of prefill and decode when they differ.
    """
    prefill, decode = backend_names(runner)
    return name == prefill != decode


def _build(name: str, stock: Any, runner: Any, settings: Settings) -> tuple[Any, BackendInfo]:
    """Build our backend for the stock one's kind of model.

    Each is imported late, since it needs parts of SGLang that other models may lack.
    """
    if name == "dsv4":
        from sglang_wavefill.engines.sglang.backends.v4 import build_v4

        return build_v4(stock, runner, settings)
    if name in DSA_NAMES:
        from sglang_wavefill.engines.sglang.backends.dsa import build_dsa

        return build_dsa(stock, runner, settings)
    from sglang_wavefill.engines.sglang.backends.dense_build import build_dense

    return build_dense(stock, runner, settings)
