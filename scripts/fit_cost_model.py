"""Fits the planner's constants to saved `wavefill bench --sweep` results from an H100.

Prints values for `planner/variants.py` and `planner/cost.py`. Needs SciPy.
"""

import argparse
import math
import statistics
from collections.abc import Sequence
from dataclasses import astuple, fields, replace
from pathlib import Path

from scipy.optimize import least_squares

from sglang_wavefill.bench.results import Row, Trial, load_results
from sglang_wavefill.planner.cost import RATES, Rates, price
from sglang_wavefill.planner.devices import GPUS
from sglang_wavefill.planner.grid import Grid
from sglang_wavefill.planner.variants import VARIANTS, Pace, Variant

# Launches far slower than their row's best are never chosen, and need only be priced roughly.
CONTENDER_RANGE, OUTSIDER_WEIGHT = 1.25, 0.2
# No card streams faster than this, and a fit must not promise it for slower memory.
MOST = {"achieved_bandwidth": 0.95}
Constants = tuple[dict[str, Variant], Rates]


def unpack(values: Sequence[float]) -> Constants:
    rest = iter(values)
    variants = {
        name: replace(variant, pace=Pace(*(next(rest) for _ in fields(Pace))))
        for name, variant in VARIANTS.items()
    }
    return variants, Rates(*rest)


def log_error(row: Row, trial: Trial, constants: Constants) -> float:
    (variants, rates), layer = constants, row.as_layer()
    grid = Grid(variants[trial.variant], trial.ctas_per_sm, layer, row.batch, trial.cut)
    cost = price(replace(GPUS["h100"], sms=row.sms), grid, layer.lengths_at(row.contexts), rates)
    return math.log(cost.total_us / trial.us)


def weighted_trials(row: Row) -> list[tuple[Row, Trial, float]]:
    contending = CONTENDER_RANGE * min(trial.us for trial in row.sweep)
    return [(row, t, 1 if t.us < contending else OUTSIDER_WEIGHT) for t in row.sweep]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    rows = [row for path in parser.parse_args().results for row in load_results(path).rows]
    trials = [trial for row in rows if row.sweep for trial in weighted_trials(row)]

    def residuals(values: Sequence[float]) -> list[float]:
        constants = unpack(values)
        return [weight * log_error(row, trial, constants) for row, trial, weight in trials]

    paces = [value for variant in VARIANTS.values() for value in astuple(variant.pace)]
    most = [20.0] * len(paces) + [MOST.get(field.name, 20.0) for field in fields(Rates)]
    fit = least_squares(residuals, [*paces, *astuple(RATES)], bounds=(0, most), ftol=1e-4)
    variants, rates = constants = unpack([float(f"{value:.3g}") for value in fit.x])
    print(*(f"{name}: {variant.pace}" for name, variant in variants.items()), rates, sep="\n")
    errors = [abs(log_error(row, t, constants)) for row, t, weight in trials if weight == 1]
    print(f"mean error on {len(errors)} contending launches: {statistics.fmean(errors):.1%}")


if __name__ == "__main__":
    main()
