"""Ranks' statuses as Prometheus gauges, which the engine's own `/metrics` collects."""

from collections import Counter
from typing import Literal

from prometheus_client import Gauge

from sglang_wavefill.status import LayerStatus, RankStatus

PLAN_GAUGES = {
    "nsplit": "NSPLIT of a layer kind's plan",
    "target_ctas": "TARGET_CTAS of a layer kind's plan",
    "waves": "Waves of CTAs in a layer kind's launch",
    "utilization": "The share of those waves' slots that the launch fills",
}
COUNT_GAUGES = {
    "steps": "Decode and verify steps since the start, by whose attention they ran",
    "tokens": "The tokens that those steps decoded or verified",
}


class Metrics:
    """The gauges whose names start with `prefix`. Each has the labels in `place`, and `rank`.

    The mode `liveall` adds the label `pid`, if the engine collects from many processes.
    """

    def __init__(
        self, prefix: str, mode: Literal["liveall", "livemostrecent"] = "liveall", *place: str
    ) -> None:
        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(prefix + name, meaning, (*place, "rank", *labels), multiprocess_mode=mode)

        self._active = gauge("active", "1 if this rank decodes with wavefill, else 0")
        self._ours = gauge("plan_ours", "1 for our kernels, 0 for stock", "batch", "layer")
        self._listed = gauge("keys_listed", "Keys of the steps that looked for shared prefixes")
        self._saved = gauge("key_reads_saved", "Reads of those keys that sharing saved")
        self._plans = {
            name: gauge(f"plan_{name}", meaning, "batch", "layer")
            for name, meaning in PLAN_GAUGES.items()
        }
        self._counts = {
            name: gauge(f"decode_{name}", meaning, "route", "reason")
            for name, meaning in COUNT_GAUGES.items()
        }
        self._shown: dict[tuple[int, ...], object] = {}

    def update(self, status: RankStatus, *place: int) -> None:
        rank = *place, status.rank
        self._active.labels(*rank).set(status.problem is None)
        if status.sharing:
            self._listed.labels(*rank).set(status.sharing.keys_listed)
            self._saved.labels(*rank).set(status.sharing.reads_saved)
        for name, gauge in self._counts.items() if status.steps is not None else ():
            totals = Counter({("ours", ""): 0})  # A share needs this series even while it is 0.
            for count in status.steps or ():
                totals[count.route, count.reason] += getattr(count, name)
            for labels, total in totals.items():
                gauge.labels(*rank, *labels).set(total)
        # The plans have hundreds of series, and seldom change.
        if self._shown.get(rank) != (plans := (status.state, status.plans)):
            self._shown[rank] = plans
            for batch, layers in status.plans.items():
                for layer in layers:
                    self._show_plan(layer, status.state == "active", *rank, batch)

    def _show_plan(self, layer: LayerStatus, active: bool, *labels: int) -> None:
        self._ours.labels(*labels, layer.layer).set(active and layer.route == "ours")
        for name, gauge in self._plans.items() if layer.route == "ours" else ():
            gauge.labels(*labels, layer.layer).set(getattr(layer, name))
