"""What `wavefill check` has found, for people and for programs."""

from typing import Any, Literal

from pydantic import BaseModel

from ..table import format_table


class LayerFinding(BaseModel):
    layer: str
    batches: tuple[int, int]
    """The first and the last of a run of captured batch sizes that share a route."""
    route: Literal["ours", "stock"]
    reason: str


class Findings(BaseModel):
    format_version: Literal[1] = 1
    ok: bool = True
    engine: str
    facts: dict[str, str] = {}
    settings: dict[str, Any] | None = None
    layers: list[LayerFinding] = []
    scratch_bytes: int | None = None
    index_list_bytes: int | None = None
    warnings: list[str] = []
    problems: list[str] = []

    def as_text(self) -> str:
        facts = dict(self.facts)
        if self.scratch_bytes is not None:
            facts["scratch"] = f"{self.scratch_bytes / 2**20:.3g} MiB on each rank"
        if self.index_list_bytes:
            facts["index lists"] = f"up to {self.index_list_bytes / 2**20:,.1f} MiB on each rank"
        lines = [f"{name:12}{fact}" for name, fact in facts.items()]
        if self.layers:
            rows = [
                {"layer": each.layer, "batches": _span(*each.batches), "runs on": each.route}
                for each in self.layers
            ]
            reasons = ["why", *(each.reason for each in self.layers)]
            lines += map("  ".join, zip(format_table(rows).splitlines(), reasons, strict=True))
        lines += [f"warning: {warning}" for warning in self.warnings]
        passed = "The check passed." if self.layers else "The settings passed."
        return "\n".join([*lines, passed if self.ok else "The check failed."])


def adaptive_warning(drafts: int) -> str:
    return (
        f"adaptive speculation is checked at {drafts} draft tokens. "
        "Each other number has its own route, scratch and index lists"
    )


def _span(first: int, last: int) -> str:
    return f"{first} to {last}" if last > first else str(first)
