"""A rank's status as Prometheus gauges, which the engine's own `/metrics` collects."""

from prometheus_client import Gauge

from sglang_wavefill.status import RankStatus

PLAN_GAUGES = {
    "nsplit": "NSPLIT of a layer kind's plan",
    "target_ctas": "TARGET_CTAS of a layer kind's plan",
    "waves": "Waves of CTAs in a layer kind's launch",
    "utilization": "The share of those waves' slots that the launch fills",
}


class Metrics:
    """The gauges of this rank, whose names all start with `prefix`."""

    def __init__(self, prefix: str) -> None:
        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            # This mode adds a `pid` label, which tells data-parallel replicas' ranks apart.
            return Gauge(prefix + name, meaning, ("rank", *labels), multiprocess_mode="liveall")

        self._active = gauge("active", "1 if this rank decodes with wavefill, else 0")
        self._ours = gauge("plan_ours", "1 for our kernels, 0 for stock", "batch", "layer")
        self._listed = gauge("keys_listed", "Keys of the steps that looked for shared prefixes")
        self._saved = gauge("key_reads_saved", "Reads of those keys that sharing saved")
        self._plans = {
            name: gauge(f"plan_{name}", meaning, "batch", "layer")
            for name, meaning in PLAN_GAUGES.items()
        }

    def update(self, status: RankStatus) -> None:
        self._active.labels(status.rank).set(status.problem is None)
        if status.sharing:
            self._listed.labels(status.rank).set(status.sharing.keys_listed)
            self._saved.labels(status.rank).set(status.sharing.reads_saved)
        for batch, layers in status.plans.items():
            for layer in layers:
                labels = status.rank, batch, layer.layer
                self._ours.labels(*labels).set(status.state == "active" and layer.route == "ours")
                for name, gauge in self._plans.items() if layer.route == "ours" else ():
                    gauge.labels(*labels).set(getattr(layer, name))
