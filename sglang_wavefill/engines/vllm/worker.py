"""vLLM's GPU worker, extended to decode with our kernels or to say why it does not."""

import time
from typing import Any

import vllm
from vllm.v1.worker.gpu_worker import Worker

from sglang_wavefill.engines.common.block.start import announce_block, decline_block
from sglang_wavefill.engines.common.counter import step_counter
from sglang_wavefill.engines.common.fallback import fall_back, fall_back_in_indexer
from sglang_wavefill.engines.common.hooks import missing_hook
from sglang_wavefill.engines.common.indexer_agreement import announce_indexer, decline_indexer
from sglang_wavefill.engines.common.report import report_start
from sglang_wavefill.engines.common.status import publisher
from sglang_wavefill.engines.vllm.backends.installed import InstalledBackend
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.settings import Settings, load_settings

from .counting import RunnerCounter
from .plugin import log_as_vllm_does
from .support import TESTED_RELEASES


class WavefillWorker(Worker):  # type: ignore[misc]
    _installed: InstalledBackend | None = None
    _counter: RunnerCounter | None = None

    def load_model(self, *args: Any, **options: Any) -> None:
        """Load the stock model, then install our decode.

        vLLM sizes its KV cache afterwards, and so allows for our scratch.
        """
        tokens = 1 + self.vllm_config.num_speculative_tokens
        announce_block()
        announce_indexer(tokens)
        super().load_model(*args, **options)
        log_as_vllm_does()
        started, settings = time.monotonic(), load_settings()
        try:
            self._installed = self._install(settings)
        except Unsupported as error:
            fall_back(str(error), settings)
        except (ImportError, AttributeError) as error:
            fall_back(missing_hook("vLLM", error), settings)
        else:
            release, seconds = vllm.__version__, time.monotonic() - started
            (decoder, backend_info, *_), tested = self._installed, release in TESTED_RELEASES
            report_start(f"vLLM {release}", decoder, backend_info, settings, seconds, tested=tested)
        finally:
            # No rank may be left waiting for this one. A verdict that was reached still stands.
            decline_indexer(tokens)
            decline_block()

    def determine_available_memory(self, *args: Any, **options: Any) -> int:
        """Return the bytes free for the KV cache, less those that we have yet to allocate."""
        available: int = super().determine_available_memory(*args, **options)
        if not self._installed or self.vllm_config.cache_config.kv_cache_memory_bytes:
            return available
        return available - self._installed.later_bytes

    def compile_or_warm_up_model(self, *args: Any, **options: Any) -> Any:
        """Capture graphs as stock does, then report any layer whose decode never reached us.

        A model may decode by a path of its own, which would otherwise bypass us silently.
        """
        self._counter = self._counter or RunnerCounter(self.model_runner, self.vllm_config)
        with self._counter.warming_up():
            result = super().compile_or_warm_up_model(*args, **options)
        graphed = self.vllm_config.compilation_config.cudagraph_mode.has_full_cudagraphs()
        if graphed and self._installed:
            _report_bypasses(self._installed)
        return result

    def check_health(self) -> str:
        """Run the stock health check, and return this rank's status as JSON.

        A call of our own would fail on a node that lacks the flag.
        """
        super().check_health()
        if publisher.status.steps is not None:
            step_counter.publish()
        return publisher.status.model_copy(update={"rank": self.rank}).model_dump_json()

    def _install(self, settings: Settings) -> InstalledBackend:
        """Install our backend for this kind of model.

        Each is imported late, since it needs parts of vLLM that other models may lack.
        """
        model = self.vllm_config.model_config.hf_text_config
        if model.model_type == "deepseek_v4":
            from sglang_wavefill.engines.vllm.backends.v4 import install_v4

            return install_v4(self.get_model(), self.vllm_config, self.device, settings)
        if model.model_type == "deepseek_v41":
            from sglang_wavefill.engines.vllm.backends.v41 import install_v41

            return install_v41(self.get_model(), self.vllm_config, self.device, settings)
        if model.model_type.startswith("deepseek_v4"):
            raise Unsupported(f"{model.model_type} is not served")
        if getattr(model, "index_topk", None):
            from sglang_wavefill.engines.vllm.backends.dsa import install_dsa

            return install_dsa(self.get_model(), self.vllm_config, self.device, settings)
        from sglang_wavefill.engines.vllm.backends.dense import install_dense

        return install_dense(self.get_model(), self.vllm_config, self.device, settings)


def _report_bypasses(installed: InstalledBackend) -> None:
    """Fall back if the graphs that vLLM has captured did not call every hook of ours."""
    if missed := sum(not hooked.reached for hooked in installed.hooked_layers):
        layers = f"{missed} of {len(installed.hooked_layers)} attention layers"
        fall_back(f"vLLM's graphs decode {layers} without calling us", load_settings())
    elif installed.indexer and not installed.indexer.reached:
        fall_back_in_indexer("vLLM's graphs score their keys without calling us", load_settings())
