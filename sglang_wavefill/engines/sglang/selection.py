"""Decides, once per backend instance, between our backend and the stock one."""

import time
from typing import Any

import sglang

from ...errors import Unsupported
from ...settings import Settings, load_settings
from .. import missing_hook
from ..board import board
from ..fallback import fall_back
from ..report import Served, report_start
from .modes import DSA_NAMES, TESTED_RELEASES, never_decodes, require_served_mode
from .publish import publish_status
from .roles import follow_role, take_role
from .runner import backend_names


def choose_backend(name: str, stock: Any, runner: Any, started: float) -> Any:
    """`stock` is what SGLang's factory `name` has built for this runner, just before `started`."""
    if runner.is_draft_worker:
        return stock  # Only the target's steps are ours.
    publish_status(runner.server_args.enable_metrics)
    if never_decodes(runner.server_args):
        take_role("prefill")
        return stock
    settings = load_settings()
    try:
        if name != "dsv4" and _only_prefills(name, runner):
            return stock
        require_served_mode(runner.server_args)
        backend, served = _build(name, stock, runner, settings)
    except Unsupported as error:
        fall_back(str(error), settings)
    except (ImportError, AttributeError) as error:
        fall_back(missing_hook("SGLang", error), settings)
    else:
        release, seconds = sglang.__version__, time.monotonic() - started
        tested = release in TESTED_RELEASES
        report_start(f"SGLang {release}", backend.decoder, served, settings, seconds, tested=tested)
        follow_role(runner.server_args)
        return backend
    return stock


def require_a_choice(runner: Any) -> None:
    """Called once the runner has its backend, which for a pure Mamba model no factory builds."""
    if not runner.is_draft_worker and board.status.state == "silent":
        publish_status(runner.server_args.enable_metrics)
        reason = f"SGLang chose {type(runner.attn_backend).__name__}, which we do not extend"
        fall_back(reason, load_settings())


def _only_prefills(name: str, runner: Any) -> bool:
    """With different prefill and decode backends, SGLang calls a factory for each."""
    prefill, decode = backend_names(runner)
    return name == prefill != decode


def _build(name: str, stock: Any, runner: Any, settings: Settings) -> tuple[Any, Served]:
    """Each adapter imports parts of SGLang that the other's models need not have."""
    if name == "dsv4":
        from .v4.build import build_v4

        return build_v4(stock, runner, settings)
    if name in DSA_NAMES:
        from .dsa.build import build_dsa

        return build_dsa(stock, runner, settings)
    from .dense.build import build_dense

    return build_dense(stock, runner, settings)
