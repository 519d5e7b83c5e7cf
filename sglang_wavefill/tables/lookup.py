"""Finds the entries that apply to a card, among the operator's tables and the shipped ones."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from sglang_wavefill.errors import BadInput
from sglang_wavefill.log import warn_once
from sglang_wavefill.planner.devices import Gpu
from sglang_wavefill.planner.overrides import NO_OVERRIDES, Overrides
from sglang_wavefill.planner.plan import Spec, TunedChoice, is_measured
from sglang_wavefill.settings import Settings

from .entries.base import Entry
from .entries.indexer import IndexerEntry
from .entries.sparse import SparseEntry
from .format import TunedTable, is_other_json, read_table

SHIPPED = Path(__file__).with_name("shipped")
# The sparse cost model was fitted to one kind of card. On another, its launch for a large batch
# can take this much longer than a raced one.
UNFITTED_SLOWDOWN = 1.15


@dataclass
class TunedTables:
    """The tuned entries that apply to one GPU and Triton version."""

    key: str = "this card"
    """What the tables were matched on, in words."""
    by_batch: dict[int, list[TunedChoice]] = field(default_factory=lambda: defaultdict(list))
    """The entries for each batch size, in order of preference."""
    refused: list[str] = field(default_factory=list)
    """What is wrong with each file that could not be read."""
    awaits_race: bool = False
    """Whether these forecast a server, which will race what they lack as it starts."""
    fitted: bool = True
    """Whether the sparse cost model was fitted to this kind of card."""

    def add(self, entries: Iterable[Entry], file: str) -> None:
        """Add entries, which rank below those already here."""
        for entry in entries:
            self.by_batch[entry.batch].append(TunedChoice(entry, file))

    def keep_routes_against(self, spec: Spec, stock: str) -> None:
        """Forget how `spec` fared against any other stock kernel. Our launches still apply."""
        for choices in self.by_batch.values():
            for place, each in enumerate(choices):
                if each.entry.stock not in (stock, None) and each.entry.serves(spec):
                    choices[place] = _with_route(each, None, use_stock=False)

    def find(self, spec: Spec, batch: int) -> TunedChoice | None:
        """Return the batch's own entry, or else a neighbour's, of which only the route applies.

        SGLang also captures its request limit, which may be any number. Between two tuned batches,
        the result that is less in our favour holds, and a lead must outlast the planner's launch.
        """
        own = self._own(spec, batch)
        if own and own.entry.stock:
            return own
        below = sorted((b for b in self.by_batch if b < batch), reverse=True)
        above = sorted(b for b in self.by_batch if b > batch)
        lower, upper = (
            next((each for each in self._entries(spec, side) if each.entry.stock), None)
            for side in (below, above)
        )
        if not (lower and upper):
            return own
        if not own and (close := next(filter(self._is_close, (upper, lower)), None)):
            return _with_route(close, close.entry.stock, use_stock=True)
        worse = upper if upper.entry.use_stock or not lower.entry.use_stock else lower
        return _with_route(own, worse.entry.stock, worse.entry.use_stock) if own else worse

    def in_use(self, specs: Iterable[Spec]) -> list[TunedChoice]:
        """Return the preferred entry for each of the specs, at each tuned batch size."""
        return [choice for spec in specs for choice in self._entries(spec, self.by_batch)]

    def describe(self, specs: Sequence[Spec], overrides: Overrides = NO_OVERRIDES) -> str:
        """Return a phrase for the log that says which tables serve the specs."""
        if not (choices := self.in_use(specs)):
            return f"no tuned table for this shape on {self.key}"
        files = ", ".join(dict.fromkeys(each.file for each in choices))
        served = {spec.kind for spec in specs if self.in_use([spec])}
        if missed := dict.fromkeys(spec.kind for spec in specs if spec.kind not in served):
            files += f", but none for {' or '.join(missed)} layers"
        pinned = {True: bool(overrides.of_indexer), False: overrides.override_tables}
        if free := sum(not pinned[isinstance(each.entry, IndexerEntry)] for each in choices):
            return f"{free} tuned launches from {files}"
        return f"pins override the tuned launches, so only routes come from {files}"

    def _is_close(self, choice: TunedChoice) -> bool:
        """Return whether the planner's launch, in place of a raced one, might lose to stock."""
        entry = choice.entry
        if self.fitted or not isinstance(entry, SparseEntry) or not entry.speedup:
            return False
        return entry.speedup < UNFITTED_SLOWDOWN

    def _entries(self, spec: Spec, batches: Iterable[int]) -> Iterator[TunedChoice]:
        return filter(None, (self._own(spec, batch) for batch in batches))

    def _own(self, spec: Spec, batch: int) -> TunedChoice | None:
        """Return the preferred entry at exactly this batch size.

        An entry that timed no stock kernel takes its route from the next that did.
        """
        choices = [each for each in self.by_batch.get(batch, ()) if each.entry.serves(spec)]
        if not choices:
            return None
        entry = choices[0].entry
        compared = (each.entry for each in choices if each.entry.stock)
        decisive = entry if entry.use_stock else next(compared, entry)
        loses = decisive.use_stock or decisive.loses_within(spec)
        return _with_route(choices[0], decisive.stock, loses)


def _with_route(choice: TunedChoice, stock: str | None, use_stock: bool) -> TunedChoice:
    entry = choice.entry.model_copy(update={"stock": stock, "use_stock": use_stock})
    return TunedChoice(entry, choice.file)


def installed_triton() -> str:
    """Return `triton.__version__` without importing Triton, for commands that need no more."""
    return metadata.version("triton").partition("+")[0]


def load_tables(gpu: Gpu, triton: str, folder: Path | None, *, strict: bool = False) -> TunedTables:
    """Load the entries for a GPU and Triton version, from `folder` and then the shipped tables.

    The H100 and H200 share a key, so within each place the nearest bandwidth comes first. With
    `strict` a damaged file raises `BadInput`: a command should stop where a server carries on.
    """
    key = f"{gpu.architecture.name} with {gpu.sms} SMs and Triton {triton}"
    tuned_tables = TunedTables(key, fitted=is_measured(gpu))
    for place in filter(None, (folder, SHIPPED)):
        ranked = [
            (abs(table.gigabytes_per_second - gpu.gigabytes_per_second), entry, path)
            for table, path in _tables_in(place, tuned_tables.refused)
            for entry in (table.all_entries if table.is_for(gpu, triton) else ())
        ]
        ranked.sort(key=lambda each: (each[0], getattr(each[1], "capacity", 0)))
        for _, entry, path in ranked:
            name = f"the shipped {path.name}" if place == SHIPPED else str(path)
            tuned_tables.add([entry], name)
    if strict and tuned_tables.refused:
        raise BadInput("; ".join(tuned_tables.refused))
    return tuned_tables


def forecast_tables(gpu: Gpu, settings: Settings, *, strict: bool = False) -> TunedTables:
    """Load the tables that a server would start from, for `wavefill plan` and `check`."""
    tuned_tables = load_tables(gpu, installed_triton(), settings.tuned_dir, strict=strict)
    tuned_tables.awaits_race = settings.race
    return tuned_tables


def _tables_in(folder: Path, refused: list[str]) -> Iterator[tuple[TunedTable, Path]]:
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        refused.append(str(error))
        return
    for path in (p for p in paths if p.suffix.lower() == ".json" and not p.name.startswith(".")):
        try:
            yield read_table(path), path
        except (BadInput, OSError) as error:
            if is_other_json(path):
                warn_once(f"{path} is ignored, because it is not a tuned table")
            else:
                refused.append(str(error))
