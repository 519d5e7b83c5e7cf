"""The status that a running server reports. The plugins write it, and `check` and `ab` read it."""

from typing import Any, Literal

from pydantic import BaseModel

KEY = "wavefill"
"""The status's key in each of the `internal_states` of SGLang's `/server_info`."""
RUST_PREFIX = f"{KEY}:"
"""SGLang's Rust server drops `KEY`. There the status is JSON, in a key of `memory_usage.graph`."""

SHARING_REPORT_S = 10  # A rank updates its counts of shared keys at most this often.


class LayerStatus(BaseModel):
    """The plan of one layer kind at one batch size."""

    layer: str
    route: Literal["ours", "stock"]
    nsplit: int
    target_ctas: int
    waves: int
    utilization: float
    summary: str


class SharingStatus(BaseModel):
    """Totals since the start, over the steps that looked for shared prefixes."""

    keys_listed: int = 0
    reads_saved: int = 0

    @property
    def share_saved(self) -> float:
        return self.reads_saved / max(self.keys_listed, 1)


class RankStatus(BaseModel):
    """One rank's state, settings and plans."""

    rank: int = 0
    state: Literal["active", "stock", "idle", "silent"] = "silent"
    """A `silent` rank has said nothing, so its process did not load the plugin."""
    detail: str = "it has not loaded the plugin"
    """The log's line, from `wavefill active`, `idle` or `keeping stock attention`."""
    host: str | None = None
    pid: int | None = None
    version: str | None = None
    gpu: str | None = None
    settings: dict[str, Any] = {}
    plans: dict[int, list[LayerStatus]] = {}
    """The plans of each batch size."""
    stock_layers: dict[str, int] = {}
    """The number of attention layers that an active rank leaves to stock, for each reason."""
    fused_block: dict[int, list[str]] = {}
    """The pieces of V4's fused block that each CUDA graph holds, by its number of rows."""
    sharing: SharingStatus | None = None

    @property
    def problem(self) -> str | None:
        """The reason why this rank does not attend with our kernels, or `None` if it does."""
        if self.state != "active":
            return f"rank {self.rank} is {self.state}: {self.detail}"
        planned = (each for layers in self.plans.values() for each in layers)
        if {each.route for each in planned if each.layer != "indexer"} == {"stock"}:
            return f"rank {self.rank} routes every layer to stock, at each batch size that it has"
        return None


class ReplicaStatus(BaseModel):
    """The ranks that hold one copy of the model, on whichever nodes they run."""

    format_version: Literal[1] = 1
    ranks: list[RankStatus]


class ServerStatus(BaseModel):
    """A vLLM server's answer at `/v1/wavefill`."""

    format_version: Literal[1] = 1
    replicas: list[ReplicaStatus]


class EngineStatus(BaseModel):
    """One vLLM engine core's answer, behind the Rust front end."""

    format_version: Literal[1] = 1
    engines: list[int]
    """The data-parallel ranks that the same front end serves."""
    replica: ReplicaStatus
