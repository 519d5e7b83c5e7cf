"""The status that a running server reports. The plugins write it, and `check` and `ab` read it."""

from typing import Any, Literal

from pydantic import BaseModel

KEY = "wavefill"
"""The status's key in each of the `internal_states` of SGLang's `/server_info`."""
RUST_PREFIX = f"{KEY}:"
"""SGLang's Rust server drops `KEY`. There the status is JSON, in a key of `memory_usage.graph`."""

SHARING_REPORT_S = 10  # A rank updates its counts of shared keys at most this often.
COUNTS_REPORT_S = 5  # Counts of steps that are not read straight from their rank are this fresh.

Reason = Literal["", "routed", "stock_layers", "mixed", "no_drafts", "fallback", "other"]
"""Why a step's attention was not all ours. It is a metric's label, so there are few."""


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


class StepCount(BaseModel):
    """The decode and verify steps since the start whose attention ran in one way."""

    route: Literal["ours", "partly", "stock"]
    """In a step that is `partly` ours, some attention layers ran stock."""
    reason: Reason = ""
    detail: str = ""
    """The route's own reason, where `reason` is `routed`."""
    steps: int
    tokens: int
    """The tokens that were decoded or verified, without padding and prompts."""


class RaceResult(BaseModel):
    """The race's verdict at one batch size."""

    route: Literal["ours", "stock"]
    speedup: float | None
    """Stock's time over ours, or `None` where the verdict is that of a neighbouring size."""


class RaceStatus(BaseModel):
    """How one kind of layer fared against its stock kernel."""

    layer: str
    stock: str
    attention: bool
    """Whether the layer attends. The indexer and the fused block's pieces are raced too."""
    sources: list[str]
    """The tables, or the race, that gave the results."""
    results: dict[int, RaceResult | None]
    """By batch size, with `None` where the race gave none."""

    @property
    def is_lost(self) -> bool:
        return all(each and each.route == "stock" for each in self.results.values())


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
    races: list[RaceStatus] = []
    steps: list[StepCount] | None = None
    """It is `None` if the rank does not count them."""

    @property
    def problem(self) -> str | None:
        """The reason why this rank does not attend with our kernels, or `None` if it does."""
        if self.state != "active":
            return f"rank {self.rank} is {self.state}: {self.detail}"
        planned = (each for layers in self.plans.values() for each in layers)
        routes = {each.route for each in planned if each.layer != "indexer"}
        lost = {race.is_lost for race in self.races if race.attention} == {True}
        # A server without CUDA graphs has no plans until it decodes.
        if lost and "ours" not in routes and self.settings.get("route") != "ours":
            return (
                f"rank {self.rank} routes every layer to stock, because ours was no faster in the "
                "race on its GPU"
            )
        if routes == {"stock"}:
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
