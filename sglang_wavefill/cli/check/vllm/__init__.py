"""What a vLLM server would do."""

import argparse
from collections.abc import Mapping

from ....engines.vllm.modes import NAME, TESTED_RELEASES, require_served_mode
from ....errors import BadInput
from ....serving.arguments import FLAG
from ....serving.vllm.arguments import SWITCHES, backend_of, is_wavefill
from .dense import foresee_dense
from .sparse import foresee_sparse


class VllmForesight:
    tested_releases, switches = TESTED_RELEASES, SWITCHES
    unread_options = "config", "hf_config_path", "hf_overrides"
    plugin_group, plugins_variable = "vllm.general_plugins", "VLLM_PLUGINS"
    model_option = "--model"
    dense, sparse = staticmethod(foresee_dense), staticmethod(foresee_sparse)

    def loads_plugin(self, listed: str) -> bool:
        return NAME in listed.split(",")  # vLLM strips no spaces.

    def is_flagged(self, served: argparse.Namespace) -> bool:
        return is_wavefill(backend_of(served))

    def add_flag(self, served: argparse.Namespace) -> None:
        """It replaces any other backend, so nothing that is foreseen depends on it."""

    def why_idle(self, served: argparse.Namespace) -> None:
        return None

    def require_flag_to_arrive(self, served: argparse.Namespace) -> None:
        if served.attention_backend and served.attention_config.get("backend"):
            raise BadInput(f"vLLM refuses {FLAG} beside a backend in --attention-config: give one")

    def require_mode(self, served: argparse.Namespace, environment: Mapping[str, str]) -> None:
        sharers = served.decode_context_parallel_size * served.prefill_context_parallel_size
        require_served_mode(
            worker_class=served.worker_cls,
            batch_invariant=bool(environment.get("VLLM_BATCH_INVARIANT", "").strip("0 ")),
            context_parallel=sharers > 1, microbatches=served.enable_dbo or served.ubatch_size > 1,
        )  # fmt: skip
