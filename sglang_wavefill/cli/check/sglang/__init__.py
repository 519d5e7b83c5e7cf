"""What an SGLang server would do."""

import argparse
from collections.abc import Mapping

from ....engines.sglang.modes import (
    IDLE,
    NAME,
    TESTED_RELEASES,
    flag_obstacle,
    flagged_fields,
    never_decodes,
    require_served_mode,
)
from ....errors import BadInput, Unsupported
from ....serving.sglang.arguments import SWITCHES, parse_serve_arguments, wavefill_flags
from .dense import foresee_dense
from .sparse import foresee_sparse


class SglangForesight:
    tested_releases, switches = TESTED_RELEASES, SWITCHES
    unread_options = "config", "json_model_override_args"
    plugin_group, plugins_variable = "sglang.srt.plugins", "SGLANG_PLUGINS"
    model_option = "--model-path"
    dense, sparse = staticmethod(foresee_dense), staticmethod(foresee_sparse)

    def loads_plugin(self, listed: str) -> bool:
        plugins = [name.strip() for name in listed.split(",")]
        return NAME in plugins or not any(plugins)

    def is_flagged(self, served: argparse.Namespace) -> bool:
        try:
            return bool(flagged_fields(served))
        except BadInput as error:
            raise Unsupported(str(error)) from None

    def add_flag(self, served: argparse.Namespace) -> None:
        added = parse_serve_arguments(wavefill_flags(served))
        vars(served).update(dict.fromkeys(flagged_fields(added), NAME))

    def why_idle(self, served: argparse.Namespace) -> str | None:
        return IDLE if never_decodes(served) else None

    def require_flag_to_arrive(self, served: argparse.Namespace) -> None:
        if obstacle := flag_obstacle(served):
            raise Unsupported(obstacle)

    def require_mode(self, served: argparse.Namespace, environment: Mapping[str, str]) -> None:
        if environment.get("SGLANG_PLATFORM"):
            raise Unsupported("with SGLANG_PLATFORM set, SGLang does not load our plugin")
        require_served_mode(served)
