"""Check and race our kernels on this GPU, and write one small report that is safe to share."""

import argparse
import re
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pydantic import BaseModel

from sglang_wavefill.bench.command import current_gpu
from sglang_wavefill.errors import Failed, Unsupported
from sglang_wavefill.planner.devices import Gpu
from sglang_wavefill.printing import say
from sglang_wavefill.race.base import Race
from sglang_wavefill.race.cache import installed_versions
from sglang_wavefill.race.process import run_apart
from sglang_wavefill.settings import load_settings
from sglang_wavefill.tables.lookup import installed_triton

from .options import list_of, one_of, require_outputs
from .races import add_engine_argument, add_race_arguments, races_of

if TYPE_CHECKING:
    from sglang_wavefill.bench.racing import RaceBench

SHAPES = {
    "v4": "--model deepseek-v4-flash --tp 4",
    "v4-tp1": "--model deepseek-v4-flash --tp 1 --layer swa,c4,c128",
    "dsa": "--model deepseek-v3.2 --tp 8",
    "gqa": "--model llama-3-8b",
    "gqa-verify": "--model llama-3-70b --tp 8 --kv-cache-dtype fp8_e4m3 --draft-tokens 4",
    "mla": "--model deepseek-v2-lite",
}
BATCHES = "1,8,32,128"
# An error's own words can hold a path, and with it the name of a user or a machine.
ERROR_TYPE = re.compile(r"\b[A-Z]\w*(?:Error|Exception|Resources|Busy)\b|is wrong by [\d.e+-]+")


class LayerResult(BaseModel):
    """What was found for one kind of layer."""

    stock: str
    kernel: str | None = None
    error: float | None = None
    speedup: dict[int, float] = {}
    """Stock's time over ours, by batch."""
    stock_wins: list[int] = []
    faults: list[str] = []


class CardReport(BaseModel):
    """It holds only the card's model, versions, figures and the types of any errors."""

    format_version: Literal[1] = 1
    gpu: str
    engine: str
    versions: dict[str, str]
    shapes: dict[str, dict[str, LayerResult]] = {}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--shapes", type=list_of(one_of(SHAPES)), help=f"{', '.join(SHAPES)} (default: all)")
    add_engine_argument(parser)
    add("--out", type=Path, default=Path("wavefill-report.json"), help="default: %(default)s")


def run(args: argparse.Namespace) -> None:
    require_outputs(None, args.out)
    gpu = current_gpu(load_settings())
    from sglang_wavefill.bench.racing import RaceBench  # It imports torch.

    bench, versions = RaceBench(gpu, thorough=False), installed_versions()
    versions["triton"] = installed_triton()
    report = CardReport(gpu=str(gpu), engine=args.engine, versions=versions)
    for shape in args.shapes or SHAPES:
        say(f"{shape}: compiling, checking and racing")
        results = {race: _checked(race, bench) for race in _races(shape, args.engine, gpu)}
        _race(results, gpu, bench.device.index or 0)
        report.shapes[shape] = {str(race): result for race, result in results.items()}
        # A later kernel may leave the GPU unusable, so what is known is saved now.
        args.out.write_text(report.model_dump_json(exclude_none=True) + "\n", encoding="utf-8")
        for race, result in results.items():
            ratios = (f"{ratio:.2f}x at {batch}" for batch, ratio in sorted(result.speedup.items()))
            print(f"{shape}, {race}: {', '.join([*ratios, *result.faults])}")
    print(f"The report is in {args.out}")
    if faulty := [n for n, each in report.shapes.items() if any(r.faults for r in each.values())]:
        raise Failed(f"a check or a race failed for {', '.join(faulty)}")


def _races(shape: str, engine: str, gpu: Gpu) -> list[Race]:
    add_race_arguments(parser := argparse.ArgumentParser())
    options = f"{SHAPES[shape]} --batch {BATCHES} --engine {engine}"
    return races_of(parser.parse_args(options.split()), gpu)


def _checked(race: Race, bench: "RaceBench") -> LayerResult:
    from sglang_wavefill.bench.kernel_checks import check_kernel

    result = LayerResult(stock=race.stock)
    try:
        if checked := check_kernel(race.spec, bench):
            result.kernel, result.error = checked.kernel, float(f"{checked.error:.2g}")
    except Unsupported as error:
        result.faults.append(_fault("the check", str(error)))
    return result


def _race(results: dict[Race, LayerResult], gpu: Gpu, device_index: int) -> None:
    """Add the outcome of each race, run just as a starting server runs it."""
    try:
        for race, outcome in run_apart([*results], gpu, device_index):
            if isinstance(outcome, str):
                results[race].faults.append(_fault("the race", outcome))
                continue
            if outcome.speedup:
                results[race].speedup[outcome.batch] = round(outcome.speedup, 3)
            results[race].stock_wins += [outcome.batch] * outcome.use_stock
    except (Failed, Unsupported) as error:
        fault = _fault("the race's process", f"{type(error).__name__}: {error}")
        for result in results.values():
            result.faults.append(fault)


def _fault(what: str, message: str) -> str:
    """Show a failure in full, and return as much of it as may be shared."""
    say(f"{what} failed: {message}")
    return ": ".join([f"{what} failed", *ERROR_TYPE.findall(message)])
