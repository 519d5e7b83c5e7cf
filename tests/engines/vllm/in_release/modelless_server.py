"""`vllm serve` on a CPU, with its own launcher, front end, core and scheduler, but no model.

The worker is vLLM's or ours, as the arguments say. It holds one attention layer and no cache, and
samples the same token at every step.
"""

from types import SimpleNamespace
from unittest.mock import patch

import torch

from . import cpu_platform

cpu_platform.install()

from vllm.entrypoints.cli.main import main  # noqa: E402
from vllm.model_executor.layers.attention import Attention  # noqa: E402
from vllm.utils.torch_utils import set_default_torch_dtype  # noqa: E402
from vllm.v1.outputs import ModelRunnerOutput  # noqa: E402
from vllm.v1.worker.gpu_worker import Worker  # noqa: E402
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase  # noqa: E402

from sglang_wavefill.ops.dense import decoder  # noqa: E402

from . import engine  # noqa: E402


def init_device(worker):
    worker.device = torch.device("cpu")


def load_model(worker, **_):
    config = worker.vllm_config
    with engine.set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        layer = Attention(4, 128, 1.0, 2, cache_config=config.cache_config, prefix="layers.0.attn")
    worker.model_runner = SimpleNamespace(get_model=lambda: layer, execute_model=execute_model)


def execute_model(step):
    requests = [*step.num_scheduled_tokens]
    fields = {"req_ids": requests, "sampled_token_ids": [[7] for _ in requests]}
    if engine.OLDEST:
        fields["req_id_to_index"] = {request: index for index, request in enumerate(requests)}
    return ModelRunnerOutput(**fields)


def returning(value):
    return lambda *_, **__: value


METHODS = {
    "__init__": WorkerBase.__init__,
    "init_device": init_device,
    "load_model": load_model,
    "execute_model": lambda worker, step: worker.model_runner.execute_model(step),
    "get_kv_cache_spec": returning({}),
    "get_kv_cache_layer_configs": returning({}),
    "get_supported_tasks": returning(("generate",)),
    "compile_or_warm_up_model": returning(CompilationTimes(0, 0)),
    **dict.fromkeys(("initialize_from_config", "reset_mm_cache", "shutdown"), returning(None)),
}

# At import, so that the processes which vLLM spawns have them too.
patch.multiple(Worker, create=True, **METHODS).start()
decoder.check_key = returning(0.0)  # Other tests run this check, which is slow in the interpreter.

if __name__ == "__main__":
    main()
