"""What `wavefill check` reports, as JSON or as text."""

from typing import Any, Literal

from pydantic import BaseModel, computed_field

from sglang_wavefill.printing import format_table


class LayerReport(BaseModel):
    """The route of one kind of layer, over a range of batch sizes."""

    layer: str
    batches: tuple[int, int]
    """The first and the last of a run of captured batch sizes that share a route."""
    route: Literal["ours", "stock"]
    reason: str
    awaits_race: bool = False
    """Whether the server decides it at start, so that `route` is only what we expect."""

    @property
    def shown(self) -> str:
        return f"{self.route}?" if self.awaits_race else self.route


class CheckReport(BaseModel):
    """The result of `wavefill check`. Unless it passes, `problems` says why not."""

    format_version: Literal[1] = 1
    verdict: Literal["passes", "fails", "cannot tell"] = "passes"
    engine: str | None = None
    flagged: bool = False
    """Whether the command itself selects wavefill."""
    facts: dict[str, str] = {}
    """Lines for the head of the report, by label."""
    settings: dict[str, Any] | None = None
    layers: list[LayerReport] = []
    scratch_bytes: int | None = None
    """The kernels' workspace on each rank."""
    index_list_bytes: int | None = None
    """The most that a dense model's index lists take on each rank."""
    warnings: list[str] = []
    problems: list[str] = []

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ok(self) -> bool:
        return self.verdict == "passes"

    def as_text(self) -> str:
        facts = dict(self.facts)
        if self.scratch_bytes is not None:
            facts["scratch"] = f"{self.scratch_bytes / 2**20:.3g} MiB on each rank"
        if self.index_list_bytes:
            facts["index lists"] = f"up to {self.index_list_bytes / 2**20:,.1f} MiB on each rank"
        lines = [f"{name:12}{fact}" for name, fact in facts.items()]
        if self.layers:
            rows = [
                {"layer": each.layer, "batches": _span(*each.batches), "runs on": each.shown}
                for each in self.layers
            ]
            reasons = ["why", *(each.reason for each in self.layers)]
            lines += map("  ".join, zip(format_table(rows).splitlines(), reasons, strict=True))
        if any(each.awaits_race for each in self.layers):
            lines.append("A route with a ? is decided at start, by the race. We expect this one.")
        lines += [f"warning: {warning}" for warning in self.warnings]
        passed = "The check passed." if self.layers or "mode" in facts else "The settings passed."
        last = {"passes": passed, "fails": "The check failed."}
        return "\n".join([*lines, last.get(self.verdict, "The check cannot tell.")])


def _span(first: int, last: int) -> str:
    return f"{first} to {last}" if last > first else str(first)
