from dataclasses import replace

from sglang_wavefill.planner.devices import GPUS
from sglang_wavefill.race.process import Result
from sglang_wavefill.race.sparse import SparseRace
from tests.helpers import c4, tuned_entry

RTX, TRITON = GPUS["rtx-pro-6000"], "3.6.0"
RACE = SparseRace(
    spec=c4(16), engine="sglang", stock="flashinfer", batches=(1, 8, 64), window_page=256
)
OTHER = replace(RACE, spec=c4(8))


def entry_of(race, batch):
    """Ours wins up to batch 8."""
    times = {"us": {"typical": 5.0 if batch <= 8 else 20.0}, "stock_us": {"typical": 10.0}}
    return tuned_entry(race.spec, batch, stock=race.stock, use_stock=batch > 8, **times)


def results_of(races):
    return (Result(race, entry_of(race, batch)) for race in races for batch in race.batches)
