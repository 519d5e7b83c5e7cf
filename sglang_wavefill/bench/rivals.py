"""What every family's stock rivals share."""

import torch

from ..errors import Unsupported

OPS = "sglang.kernels.ops.attention"
FLASHINFER_WORKSPACE_BYTES = 384 << 20


def require_architecture(major: int, name: str) -> None:
    if torch.cuda.get_device_capability()[0] != major:
        raise Unsupported(f"its kernel is for {name}")
