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
from sglang_wavefill.planner.cost import RATES, Grid, Rates, price
from sglang_wavefill.planner.devices import GPUS
from sglang_wavefill.planner.layers import Lengths
from sglang_wavefill.planner.variants import VARIANTS, Variant

H100 = GPUS["h100"]
FITTED = ("start_us", "tile_us", "crowding")
# Launches far slower than their row's best are never chosen, and need only be priced roughly.
CONTENDER_RANGE, OUTSIDER_WEIGHT = 1.3, 0.3


def unpack(values: Sequence[float]) -> tuple[dict[int, Variant], Rates]:
    rest = iter(values)
    variants = {v.block_h: replace(v, **{name: next(rest) for name in FITTED}) for v in VARIANTS}
    return variants, Rates(*rest)


def log_error(row: Row, trial: Trial, variants: dict[int, Variant], rates: Rates) -> float:
    layer, variant = row.as_layer(), variants[trial.block_h]
    resident = variant.footprint.ctas_per_sm(H100.architecture)
    grid = Grid(variant, resident, row.batch, row.heads, trial.nsplit, trial.tiles_per_split)
    lengths = Lengths(layer.tiles_at(row.context), layer.tiles_at(row.longest_context))
    return math.log(price(H100, grid, lengths, rates).total_us / trial.us)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    rows = [row for path in parser.parse_args().results for row in load_results(path).rows]
    trials = [
        (
            row,
            trial,
            1 if trial.us < CONTENDER_RANGE * min(t.us for t in row.sweep) else OUTSIDER_WEIGHT,
        )
        for row in rows
        for trial in row.sweep
    ]

    def residuals(values: Sequence[float]) -> list[float]:
        constants = unpack(values)
        return [weight * log_error(row, trial, *constants) for row, trial, weight in trials]

    start = [getattr(variant, name) for variant in VARIANTS for name in FITTED] + [*astuple(RATES)]
    # No card streams faster than this, and a fit must not promise it for slower memory.
    most = [20.0] * (len(start) - len(astuple(RATES))) + [
        0.95 if field.name == "achieved_bandwidth" else 20.0 for field in fields(Rates)
    ]
    fit = least_squares(residuals, start, bounds=(1e-4, most))
    variants, rates = unpack([float(f"{value:.3g}") for value in fit.x])
    print(*variants.values(), rates, sep="\n")
    errors = [abs(log_error(row, t, variants, rates)) for row, t, weight in trials if weight == 1]
    print(f"mean error on {len(errors)} contending launches: {statistics.fmean(errors):.1%}")


if __name__ == "__main__":
    main()
