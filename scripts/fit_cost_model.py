"""Fits the planner's constants to saved `wavefill bench --sweep` results from an H100.

Prints values for `config.py` and `cost.py` in `ops/sparse`. Needs SciPy. A fit is for one layout.
DSA's keep the rates that V4's gave.
"""

import argparse
import math
import statistics
from collections.abc import Sequence
from dataclasses import astuple, fields, replace
from pathlib import Path

from scipy.optimize import least_squares

from sglang_wavefill.bench.sparse.results import SparseRow, Trial, load_sparse_results
from sglang_wavefill.ops.sparse.config import ALL_CONFIGS, CtaCost, KernelConfig, LaunchConfig
from sglang_wavefill.ops.sparse.cost import RATES, Rates, estimate_cost
from sglang_wavefill.planner.devices import GPUS

# Launches far slower than their row's best are never chosen, and need only be fitted roughly.
CONTENDER_RANGE, OUTSIDER_WEIGHT = 1.25, 0.2
# No card streams faster than this, and a fit must not promise it for slower memory.
UPPER_BOUNDS = {"achieved_bandwidth": 0.95}
Constants = tuple[dict[str, KernelConfig], Rates]


def unpack(values: Sequence[float], fitted: Sequence[KernelConfig]) -> Constants:
    rest = iter(values)
    configs = {
        config.name: replace(config, cta_cost=CtaCost(*(next(rest) for _ in fields(CtaCost))))
        for config in fitted
    }
    return configs, Rates(*([*rest] or astuple(RATES)))


def log_error(row: SparseRow, trial: Trial, constants: Constants) -> float:
    (configs, rates), spec = constants, row.as_spec()
    launch = LaunchConfig(configs[trial.variant], trial.ctas_per_sm, spec, row.batch, trial.split)
    cost = estimate_cost(
        replace(GPUS["h100"], sms=row.sms), launch, spec.lengths_at(row.contexts), rates
    )
    return math.log(cost.total_us / trial.us)


def weighted_trials(row: SparseRow) -> list[tuple[SparseRow, Trial, float]]:
    contending = CONTENDER_RANGE * min(trial.us for trial in row.sweep)
    return [(row, t, 1 if t.us < contending else OUTSIDER_WEIGHT) for t in row.sweep]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    rows = [row for path in parser.parse_args().results for row in load_sparse_results(path).rows]
    layout, *others = {row.as_spec().layout for row in rows}
    if others or any(row.tokens for row in rows):
        parser.error("give results of one layout, and none of a verify")
    fitted = [config for config in ALL_CONFIGS if config.layout == layout]
    trials = [trial for row in rows if row.sweep for trial in weighted_trials(row)]

    def residuals(values: Sequence[float]) -> list[float]:
        constants = unpack(values, fitted)
        return [weight * log_error(row, trial, constants) for row, trial, weight in trials]

    cta_costs = [value for config in fitted for value in astuple(config.cta_cost)]
    free_rates = vars(RATES) if layout == "v4" else {}
    maximum = [20.0] * len(cta_costs) + [UPPER_BOUNDS.get(name, 20.0) for name in free_rates]
    fit = least_squares(
        residuals, [*cta_costs, *free_rates.values()], bounds=(0, maximum), ftol=1e-4
    )
    configs, rates = constants = unpack([float(f"{value:.3g}") for value in fit.x], fitted)
    print(*(f"{name}: {config.cta_cost}" for name, config in configs.items()), rates, sep="\n")
    errors = [abs(log_error(row, t, constants)) for row, t, weight in trials if weight == 1]
    print(f"mean error on {len(errors)} contending launches: {statistics.fmean(errors):.1%}")


if __name__ == "__main__":
    main()
