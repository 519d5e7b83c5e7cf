"""What an A/B measured, as it is saved. `summary` derives the verdicts from this alone."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from sglang_wavefill.status import LayerStatus, RankStatus

from .arms import Arm

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Workload(BaseModel):
    """The load that every arm is given. `prompt_tokens` is a mean, and `None` for a file."""

    concurrency: list[int]
    requests_per_slot: int
    new_tokens: int
    prompts: str
    """`even`, `uneven`, or the name of a file."""
    prompt_tokens: int | None
    fresh_prompts: bool


class Point(BaseModel):
    """The measurements at one concurrency in one run. Failed requests count only in `errors`."""

    concurrency: int
    tokens_per_s: Positive
    request_tokens_per_s: float
    latency_p50_s: float
    itl_p50_ms: float
    itl_p99_ms: float
    requests: int
    errors: int = 0
    first_error: str | None = None
    cached_share: float | None = 0.0
    """The share of prompt tokens that the server did not have to prefill, if it says."""
    client_busy: float = 0.0
    """The share of the time for which the load generator itself was computing."""


class Agreement(BaseModel):
    """One run's log-probabilities under load, against the baseline's at a light load."""

    steps: int
    """The decode steps that were compared."""
    mean_gap: float
    worst_gap: float
    broken_steps: int
    """The steps with a NaN or an infinity."""
    cut_short: int = 0
    """The answers that matched the reference's tokens, but ended before it did."""
    spread: float
    """The mean gap, in nats, between the reference's first and last listed tokens.

    Dummy weights leave almost none.
    """


class Run(BaseModel):
    """One start of one arm, whose server has been checked to be that arm."""

    arm: str
    round: int
    ready_s: float
    sglang: str | None = None
    vllm: str | None = None
    """The engine's release, in the one of these fields that has its name."""
    model: str | None = None
    ranks: int = 0
    status: RankStatus | None = None
    """The first rank's status."""
    points: list[Point] = []
    agreement: Agreement | None = None
    warnings: list[str] = []

    @property
    def engine(self) -> str:
        return f"vLLM {self.vllm}" if self.vllm else f"SGLang {self.sglang}"

    def plans_at(self, batch: int) -> list[LayerStatus]:
        """Return the plans that serve `batch`, which is padded to the next size with a graph."""
        plans = self.status.plans if self.status else {}
        return plans.get(min((size for size in plans if size >= batch), default=0), [])

    def is_all_stock_at(self, batch: int) -> bool:
        return {layer.route for layer in self.plans_at(batch)} == {"stock"}


class Results(BaseModel):
    """The contents of `results.json`."""

    format_version: Literal[1]
    kind: Literal["ab"]
    command: str
    started: str
    wavefill: str
    restarts: bool
    """Whether each run had a newly started server."""
    rounds: int
    workload: Workload
    arms: Annotated[list[Arm], Field(min_length=2)]
    """The arms, of which the baseline is the first."""
    runs: list[Run] = []
    stopped: str | None = None
    """Why the A/B did not finish, if it did not."""

    def runs_of(self, arm: Arm) -> list[Run]:
        return [run for run in self.runs if run.arm == arm.name]

    def points_of(self, arm: Arm, concurrency: int) -> list[Point]:
        return [p for run in self.runs_of(arm) for p in run.points if p.concurrency == concurrency]
