"""The engines import torchvision for images only, and its wheels need one exact build of torch."""

import sys
from unittest.mock import MagicMock

__version__ = "0.26.0"
__path__ = []
for name in ("", ".functional", ".v2", ".v2.functional", ".v2.functional._geometry"):
    sys.modules[f"{__name__}.transforms{name}"] = MagicMock()
sys.modules[f"{__name__}.io"] = MagicMock()
