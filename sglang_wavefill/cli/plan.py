"""Show the launch that each layer kind and batch would get. Needs no GPU."""

import argparse
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from sglang_wavefill.errors import BadInput
from sglang_wavefill.models.checkpoint import load_model
from sglang_wavefill.models.dense import DenseModel
from sglang_wavefill.models.selection import (
    KINDS,
    asks_for_block,
    block_pieces,
    chosen_indexers,
    dense_specs,
    refuse,
    sparse_layers,
    wants_fp8,
)
from sglang_wavefill.models.sparse import DsaModel, SparseModel
from sglang_wavefill.ops.block.plan import SWITCHES, plan_block
from sglang_wavefill.ops.dense import plan as dense
from sglang_wavefill.ops.indexer.config import KEY_BLOCKS, WARP_COUNTS
from sglang_wavefill.ops.indexer.plan import plan_indexer
from sglang_wavefill.ops.sparse import plan as sparse
from sglang_wavefill.ops.sparse.config import BLOCK_HS, MAX_NSPLIT
from sglang_wavefill.planner.devices import GPUS, SM90, Gpu
from sglang_wavefill.planner.overrides import Overrides
from sglang_wavefill.planner.plan import TYPICAL_CONTEXT, Plan
from sglang_wavefill.printing import format_table
from sglang_wavefill.settings import load_settings, unfit_indexer_overrides
from sglang_wavefill.tables.lookup import TunedTables, installed_triton, load_tables

from .options import add_model_arguments, count, list_of, number_in, one_of, or_auto

ROW_FORMATS = {"v4": "", "dsa": " on FP8 rows", "dsa_bf16": " on bf16 rows"}


class Section(NamedTuple):
    """One operation's plans, and the text around their table."""

    shape: str
    plans: Sequence[Plan]
    overridden: str
    """The overrides that apply to this operation, or empty."""
    notes: Sequence[str]
    cost_of_overrides: Callable[[Gpu, Any, int, Overrides], float] | None = None
    """`None` for an operation with no cost model, whose table shows no times."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpu", type=one_of(GPUS), required=True, help=", ".join(GPUS))
    parser.add_argument("--tp", type=count(), default=1, help="ranks that share the heads")
    parser.add_argument("--batch", type=list_of(count()), default="1,8,32,48,64,80,96,128,256")
    parser.add_argument(
        "--layer", type=list_of(one_of(KINDS)), help=f"{', '.join(KINDS)} (default: attention)"
    )
    add_model_arguments(parser)
    parser.add_argument(
        "--triton", type=str.strip, help="whose tuned tables apply (default: the installed version)"
    )
    parser.add_argument("--explain", action="store_true", help="add a sentence on each plan")
    what_if = parser.add_argument_group(
        "what-ifs", "Each overrides its SGLANG_WAVEFILL_ variable; `auto` clears it."
    )
    what_ifs = {
        "--target-ctas": count(),
        "--nsplit": count(MAX_NSPLIT),
        "--block-h": number_in(BLOCK_HS),
        "--ctas-per-sm": count(32),
        "--sm-count": count(),
        "--indexer-block": number_in(KEY_BLOCKS),
        "--indexer-warps": number_in(WARP_COUNTS),
    }
    for flag, parse in what_ifs.items():
        what_if.add_argument(flag, type=or_auto(parse), default=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> None:
    settings, given = load_settings(), vars(args)
    if "indexer_block" in given:
        given["key_block"] = given["indexer_block"]
    overrides = replace(
        settings.overrides, **{name: given[name] for name in asdict(Overrides()) if name in given}
    )
    if problem := unfit_indexer_overrides(overrides, "--indexer-block", "--indexer-warps"):
        raise BadInput(problem)
    gpu = GPUS[args.gpu]
    gpu = replace(gpu, sms=given.get("sm_count", settings.sm_count) or gpu.sms)
    model = load_model(args.model)
    triton = args.triton or installed_triton()
    tuned_tables = load_tables(gpu, triton, settings.tuned_dir, strict=True)
    tuned_tables.awaits_race = settings.race
    block = []
    if asks_for_block(args):
        block = [_plan_block(args, model, gpu, settings.fused_block, tuned_tables)]
    if isinstance(model, DenseModel):
        sections = [_plan_dense_model(args, model, gpu, overrides, tuned_tables)]
    else:
        sections = [*_plan_sparse_model(args, model, gpu, overrides, tuned_tables), *block]

    if args.json:
        print(json.dumps([plan.as_json() for each in sections for plan in each.plans], indent=2))
        return
    print("\n\n".join("\n".join(_format(args, each, gpu, overrides)) for each in sections))
    if isinstance(model, DsaModel) and gpu.architecture != SM90:
        print("Here SGLang may choose a cache that we do not read. `wavefill check` tells.")


def _format(
    args: argparse.Namespace, section: Section, gpu: Gpu, overrides: Overrides
) -> Iterator[str]:
    """Yield a section's heading, table, notes and explanations."""
    rows = [plan.as_row() for plan in section.plans]
    if section.overridden and section.cost_of_overrides:
        for row, plan in zip(rows, section.plans, strict=True):
            ratio = section.cost_of_overrides(gpu, plan.spec, plan.batch, overrides)
            row["cost of pins"] = f"{round(100 * (ratio - 1)):+d}%"
    yield f"{args.model}, {section.shape}, on {gpu}"
    yield format_table(rows)
    if section.cost_of_overrides:
        yield f"Times are predictions for {TYPICAL_CONTEXT} tokens of context, not measurements."
    if section.overridden:
        yield f"Pinned: {section.overridden}."
    if any(plan.route.awaits_race for plan in section.plans):
        yield "A route with ? is what we expect. The server decides it by a race as it starts."
    yield from section.notes
    for plan in section.plans if args.explain else ():
        yield f"\n{plan.spec.kind}: {plan.explain()}"


def _plan_dense_model(
    args: argparse.Namespace, model: DenseModel, gpu: Gpu, overrides: Overrides,
    tuned_tables: TunedTables,
) -> Section:  # fmt: skip
    refuse(args, "does not change a dense model's plan", "--context-limit")
    specs = dense_specs(args, model, args.tp)
    plans = [
        dense.plan_dense(gpu, spec, batch, overrides, tuned_tables)
        for spec in specs
        for batch in args.batch
    ]
    lacking = model.kinds(args.tp, wants_fp8(args), args.draft_tokens).lacking
    notes = _route_notes(tuned_tables.describe(specs, overrides), plans)
    if not all(plan.route.ours for plan in plans):
        notes.append("If the engine's default is Triton, more is ours. `wavefill check` tells.")
    notes += [f"The {kind} layers stay on stock: {reason}." for kind, reason in lacking.items()]
    shape = f"{specs[0].shape} per rank"
    return Section(shape, plans, str(overrides), notes, dense.cost_of_overrides)


def _plan_sparse_model(
    args: argparse.Namespace, model: SparseModel, gpu: Gpu, overrides: Overrides,
    tuned_tables: TunedTables,
) -> Iterator[Section]:  # fmt: skip
    """Yield a section for attention and one for the indexer, as `--layer` chooses."""
    if isinstance(model, DsaModel):
        refuse(args, "does not change a DSA model's plan", "--context-limit")
    specs, tokens = sparse_layers(args, model, args.tp, gpu.architecture), args.draft_tokens
    plans: list[Plan] = []
    # Each verified token has index lists of its own, and so is planned as a request.
    for spec, rows in ((spec, batch * tokens) for spec in specs for batch in args.batch):
        plan = sparse.plan_sparse(gpu, spec, rows, overrides, tuned_tables=tuned_tables)
        plans.append(replace(plan, tokens=tokens))
    if plans:
        shape = f"{specs[0].heads} heads per rank{ROW_FORMATS[specs[0].layout]}"
        shape += f", verify {tokens}" * (tokens > 1)
        notes = _route_notes(tuned_tables.describe(specs, overrides), plans)
        yield Section(shape, plans, str(overrides), notes, sparse.cost_of_overrides)
    for indexer in chosen_indexers(args, model):
        plans = [plan_indexer(gpu, indexer, batch, overrides, tuned_tables) for batch in args.batch]
        notes = _route_notes(tuned_tables.describe([indexer], overrides), plans)
        yield Section(str(indexer), plans, overrides.of_indexer, notes)


def _plan_block(
    args: argparse.Namespace, model: SparseModel | DenseModel, gpu: Gpu, setting: bool | None,
    tuned_tables: TunedTables,
) -> Section:  # fmt: skip
    specs = block_pieces(args, model, args.tp)
    row_counts = [batch * args.draft_tokens for batch in args.batch]
    blocks = {
        rows: plan_block(gpu, specs, rows, setting, tuned_tables=tuned_tables)
        for rows in row_counts
    }
    plans = [block.pieces[index] for index in range(len(specs)) for block in blocks.values()]
    switches = {
        switch: ", ".join(str(rows) for rows, block in blocks.items() if switch in block.switches)
        for switch in SWITCHES
    }
    notes = [
        *dict.fromkeys(f"On stock: {plan.route.reason}." for plan in plans if not plan.route.ours),
        *(f"Row counts with {switch}: {rows or 'none'}." for switch, rows in switches.items()),
        "These are SGLang's pieces. vLLM's differ a little.",
    ]
    shape = f"the fused block at {model.num_attention_heads // args.tp} heads per rank"
    shape += f", verify {args.draft_tokens}" * (args.draft_tokens > 1)
    pinned = "" if setting is None else f"FUSED_BLOCK={'on' if setting else 'off'}"
    return Section(shape, plans, pinned, notes)


def _route_notes(tables: str, plans: Sequence[Plan]) -> list[str]:
    """Return lines that name the tuned tables in use, and each reason for a route to stock."""
    on_stock = (f"{p.spec.kind} on stock: {p.route.reason}." for p in plans if not p.route.ours)
    return [f"Tables: {tables}.", *dict.fromkeys(on_stock)]
