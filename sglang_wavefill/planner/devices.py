"""Describes a GPU to the planner. A server queries its device, and offline plans use a preset."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Architecture:
    """The resource limits of one SM, which bound how many CTAs it holds at once."""

    name: str
    shared_bytes: int
    threads: int
    ctas: int
    registers: int = 65_536


SM90 = Architecture("sm90", shared_bytes=233_472, threads=2_048, ctas=32)
SM120 = Architecture("sm120", shared_bytes=102_400, threads=1_536, ctas=24)
SM121 = Architecture("sm121", shared_bytes=102_400, threads=1_536, ctas=24)
ARCHITECTURES = {architecture.name: architecture for architecture in (SM90, SM120, SM121)}


@dataclass(frozen=True)
class Gpu:
    """A GPU model: its architecture, its SM count and its nominal memory bandwidth."""

    name: str
    architecture: Architecture
    sms: int
    gigabytes_per_second: float

    def __post_init__(self) -> None:
        if self.sms < 1:
            raise ValueError(f"sms must be at least 1, not {self.sms}")

    def __str__(self) -> str:
        return f"{self.name} ({self.architecture.name}, {self.sms} SMs)"


GPUS = {
    "rtx-pro-6000": Gpu("RTX PRO 6000", SM120, 188, 1_792),
    "rtx-5090": Gpu("RTX 5090", SM120, 170, 1_792),
    "rtx-pro-5000": Gpu("RTX PRO 5000", SM120, 110, 1_344),
    "rtx-5080": Gpu("RTX 5080", SM120, 84, 960),
    "gb10": Gpu("GB10", SM121, 48, 273),
    "h100": Gpu("H100 SXM", SM90, 132, 3_352),
    "h100-sxm": Gpu("H100 SXM", SM90, 132, 3_352),
    "h100-pcie": Gpu("H100 PCIe", SM90, 114, 2_039),
    "h200": Gpu("H200", SM90, 132, 4_800),
    "h20": Gpu("H20", SM90, 78, 4_000),
}
