"""Lets vLLM's GPU classes run on a CPU, with Triton's interpreter and none of its binaries."""

from unittest.mock import MagicMock

import torch
import vllm.platforms
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum

BACKENDS = "vllm.v1.attention.backends"
GPU_WORKER = "vllm.v1.worker.gpu_worker.Worker"


class Interpreter(Platform):
    _enum = PlatformEnum.UNSPECIFIED
    device_name = device_type = "cpu"
    dist_backend = "gloo"
    capability = DeviceCapability(9, 0)

    def is_unspecified(self):
        """Our reader replaces an unspecified platform, and later tests would inherit its choice."""
        return False

    @classmethod
    def check_and_update_config(cls, config):
        if config.parallel_config.worker_cls == "auto":
            config.parallel_config.worker_cls = GPU_WORKER

    @classmethod
    def get_attn_backend_cls(cls, selected, attn_selector_config, num_heads=None):
        if selected:
            return selected.get_path()
        if attn_selector_config.use_mla:
            return f"{BACKENDS}.mla.triton_mla.TritonMLABackend"
        return f"{BACKENDS}.triton_attn.TritonAttentionBackend"

    @classmethod
    def get_device_capability(cls, device_id=0):
        return cls.capability

    @classmethod
    def num_compute_units(cls, device_id=0):
        return 2

    @classmethod
    def support_static_graph_mode(cls):
        return True

    @classmethod
    def support_hybrid_kv_cache(cls):
        return True

    @classmethod
    def is_pin_memory_available(cls):
        return False


def install():
    vllm.platforms._current_platform = Interpreter()
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    torch.Tensor.pin_memory = lambda tensor: tensor
    torch.cuda.Event, torch.accelerator.empty_cache = MagicMock(), MagicMock()

    from vllm import _custom_ops
    from vllm.model_executor.layers.attention import mla_attention
    from vllm.utils import torch_utils
    from vllm.v1.attention.backends import flash_attn, utils
    from vllm.v1.attention.backends.mla import sparse_swa
    from vllm.v1.worker.gpu import attn_utils

    torch_utils.PIN_MEMORY = utils.PIN_MEMORY = False
    flash_attn.reshape_and_cache_flash = _store_keys_and_values
    torch.ops._C_cache_ops.reshape_and_cache_flash = _store_keys_and_values
    flash_attn.flash_attn_supports_kv_cache_dtype = lambda *_, **__: True
    flash_attn.flash_attn_supports_sinks = lambda: True
    _custom_ops.scaled_fp8_quant = lambda rows, scale, **_: (_narrowed(rows, scale), scale)
    _custom_ops.concat_and_cache_mla = _store_latent
    sparse_swa.get_mla_metadata = lambda: (MagicMock(), None)
    if vllm.__version__ == "0.26.0":
        attn_utils.bind_kv_cache = _bind_caches
    mla_attention.get_mla_prefill_backend = lambda _: MagicMock()


def _bind_caches(caches, layers, *_):
    """vLLM's own refuses several caches to a layer on a platform that it does not know."""
    for name, pages in caches.items():
        layers[name].kv_cache = pages


def _store_keys_and_values(key, value, keys, values, slots, _dtype, k_scale, v_scale):
    _store(key, keys, slots, k_scale)
    _store(value, values, slots, v_scale)


def _store_latent(latent, rope, pages, slots, kv_cache_dtype, scale, **_):
    _store(torch.cat([latent, rope], -1), pages, slots, scale)


def _narrowed(rows, scale):
    return (rows / scale).to(torch.float8_e4m3fn)


def _store(rows, pages, slots, scale):
    if pages.element_size() == 1:
        rows = _narrowed(rows, scale).view(pages.dtype)
    for row, slot in zip(rows, slots.tolist(), strict=False):
        if slot >= 0:
            pages[divmod(slot, pages.shape[1])] = row
