"""An operator's overrides of the planner."""

from dataclasses import dataclass

from .occupancy import ceil_div


@dataclass(frozen=True)
class Pins:
    """Choices taken out of the planner's hands. `None` leaves one to it."""

    nsplit: int | None = None
    target_ctas: int | None = None
    block_h: int | None = None
    ctas_per_sm: int | None = None
    force_ours: bool = False

    @property
    def override_tables(self) -> bool:
        return any((self.nsplit, self.target_ctas, self.block_h, self.ctas_per_sm))

    def __str__(self) -> str:
        """The pins that override the cost model, by the names that operators know."""
        named = {"NSPLIT": self.nsplit, "TARGET_CTAS": self.target_ctas, "BLOCK_H": self.block_h}
        pins = " ".join(f"{name}={value}" for name, value in named.items() if value)
        return pins + (" (NSPLIT wins)" if self.nsplit and self.target_ctas else "")

    def target_or(self, ctas: int) -> int:
        """The TARGET_CTAS that a plan reports: the pin, where it was in force."""
        return self.target_ctas if self.target_ctas and not self.nsplit else ctas

    def nsplit_for(self, ctas_per_split: int) -> int | None:
        return self.nsplit or ceil_div(self.target_ctas or 0, ctas_per_split) or None


NO_PINS = Pins()
