"""The indexer's kernel against float64, also on inputs that have broken other decode kernels."""

import math
import random
from dataclasses import replace

import pytest
import torch

from sglang_wavefill import indexer_logits
from sglang_wavefill.bench.indexer.results import TIE
from sglang_wavefill.ops.common.device import describe_gpu
from sglang_wavefill.ops.common.triton_utils import INTERPRETED
from sglang_wavefill.ops.indexer.plan import plan_indexer
from sglang_wavefill.ops.indexer.reference import indexer_reference, random_params
from sglang_wavefill.ops.indexer.selftest import comparable, run_poisoned
from sglang_wavefill.ops.indexer.spec import IndexerSpec
from sglang_wavefill.planner.devices import GPUS
from sglang_wavefill.planner.overrides import Overrides
from tests.helpers import DEVICE, assert_matches, ints


def params_of(lengths, heads=64, tokens=1, **options):
    return random_params(IndexerSpec(heads, tokens), lengths, DEVICE, **options)


def solve(params, parts=3, key_block=64):
    spec, gpu = IndexerSpec(params.q.shape[1], params.tokens), describe_gpu(params.q.device)
    plan = plan_indexer(gpu, spec, len(params.page_table), Overrides(key_block=key_block))
    return run_poisoned(params, replace(plan, forced_partitions=parts))


def assert_right(result, params):
    reference = indexer_reference(params)
    assert torch.equal(result.isnan(), reference.isnan()), "just each row's keys are written"
    assert_matches(*comparable(result, reference))


def test_one_key_worked_by_hand():
    params = params_of([1], heads=3)
    page = params.pages[params.page_table[0, 0]]
    page[:128] = torch.full((128,), 2.0).to(torch.float8_e4m3fn).view(torch.uint8)
    page[8_192:].view(torch.float32)[0] = 0.25
    q = torch.tensor([1.0, -1.0, 3.0])[None, :, None].repeat(1, 1, 128).to(DEVICE, params.q.dtype)
    params = replace(params, q=q, weights=torch.tensor([[1.0, 100.0, -2.0]], device=DEVICE))
    by_hand = 0.25 * (256 * 1 + 0 * 100 + 768 * -2)
    assert indexer_reference(params)[0, 0] == by_hand
    assert indexer_logits(**vars(params))[0, 0] == by_hand


@pytest.mark.full(sample=1)
@pytest.mark.parametrize(
    ("key_block", "warps"), [(64, 4), (128, 4), (128, 8), (256, 4), (256, 8), (256, 16)]
)
def test_every_tiling_matches_the_reference(key_block, warps):
    params = params_of([5, 0, 700, 64, 257, 0])
    out = torch.full((6, params.max_keys), math.nan, device=DEVICE)
    assert indexer_logits(**vars(params), key_block=key_block, warps=warps, out=out) is out
    assert_right(out, params)


@pytest.mark.parametrize("heads", [1, 3, 5, 6, 7, 12, 32, 33])
def test_any_count_of_heads(heads):
    params = params_of([70, 3], heads)
    assert_right(solve(params), params)


@pytest.mark.parametrize("tokens", [2, 3, 4, 5])
def test_draft_tokens_share_a_requests_pages(tokens):
    params = params_of([130, 0, 2, 65], heads=16, tokens=tokens)
    assert_right(solve(params), params)


def test_each_draft_token_scores_just_the_positions_that_it_may_see():
    prefixes = [0, 62, 600 if INTERPRETED else 131_072]
    params = params_of(
        [prefix + 4 for prefix in prefixes] + [0], heads=16, tokens=4
    )  # And padding.
    positions = torch.arange(params.max_keys, device=DEVICE).float()
    # Keys and queries are ones, and the weights undo their sum, so a logit is its key's scale.
    for ones in (params.q.view(torch.uint8), params.pages[:, :8_192]):
        ones.fill_(0x38)
    params.weights.fill_(1 / (16 * 128))
    for listed in params.page_table.long():
        scales = params.pages[:, 8_192:].view(torch.float32)
        scales[listed[listed > 0]] = positions.view(-1, 64)[listed > 0]
    seen = ints([prefix + token + 1 for prefix in prefixes for token in range(4)] + [0] * 4)
    assert torch.equal(solve(params).nan_to_num(-1), positions.where(positions < seen[:, None], -1))


@pytest.mark.parametrize("seed", range(8))
def test_the_schedule_covers_each_key_of_any_batch(seed):
    draw = random.Random(seed)
    batch = (1, 7, 32, 33, 256, 257, 600, 20)[seed]
    lengths = [0] * batch
    for request in draw.sample(range(batch), min(batch, 9)):
        lengths[request] = int(2 ** draw.uniform(0, 9))
    params = params_of(lengths, heads=1)
    assert_right(solve(params, draw.choice([1, 2, 5, 13]), draw.choice([64, 128, 256])), params)


def test_one_partition_takes_requests_shorter_and_longer_than_its_pipeline():
    params = params_of([1, 64, 0, 65, 3, 400, 128, 0, 0, 129, 2, 2, 200], heads=16)
    assert_right(solve(params, parts=1), params)


def test_a_batch_without_keys_writes_nothing():
    assert solve(params_of([0, 0, 0])).isnan().all()


def test_junk_past_the_length_changes_no_bit():
    junk, clean = (params_of([13, 100], width=4, unused=byte) for byte in (0xFF, 0))
    junk.page_table[:, 2:] = 2**31 - 1
    assert torch.equal(solve(junk).nan_to_num(), solve(clean).nan_to_num())
    assert_right(solve(junk), clean)


@pytest.mark.parametrize("page", [-1, 10**6])
def test_a_page_outside_the_pool_is_never_read(page):
    params = params_of([150])
    params.page_table[0, 1] = page
    assert (solve(params, key_block=128)[0, 64:128] == -math.inf).all()
    assert_right(solve(params, key_block=128), params)


@pytest.mark.full
def test_lengths_are_held_within_the_table_and_the_result():
    params = replace(params_of([128, 128]), lengths=ints([10**9, -5]))
    assert_right(solve(params), params)
    guarded = torch.full((2, 128), math.nan, device=DEVICE)
    indexer_logits(**vars(params), out=guarded[:, :70])
    assert guarded.isnan().sum(1).tolist() == [128 - 70, 128]


@pytest.mark.big
def test_a_page_past_two_gigabytes_is_found():
    params = params_of([64])
    pages = params.pages.new_empty(2**31 // 8_448 + 2, 8_448)
    pages[-1] = params.pages[1]
    assert_right(solve(replace(params, pages=pages, page_table=ints([[len(pages) - 1]]))), params)


@pytest.mark.parametrize("sms", [1, 7, 48] if INTERPRETED else [1, 7, 48, 188, 1_000])
def test_neither_the_sm_count_nor_the_batch_changes_a_bit(sms):
    params = params_of([200, 90, 1], heads=16)
    plan = plan_indexer(replace(GPUS["h100"], sms=sms), IndexerSpec(16), 3)
    alone = run_poisoned(params.requests(1, 2), replace(plan, forced_partitions=1))
    assert torch.equal(run_poisoned(params, plan)[1, :90], alone[0, :90])
    assert_right(alone, params.requests(1, 2))


@pytest.mark.full
def test_a_long_row_has_the_same_bits_alone_and_among_others():
    params = params_of(
        [4_097 if request == 5 else 70 * (request % 9 == 0) for request in range(64)]
    )
    alone = solve(params.requests(5, 6), key_block=256)
    assert_right(alone, params.requests(5, 6))
    for batch in (7, 64):
        among = solve(params.requests(0, batch), parts=batch, key_block=256)
        assert torch.equal(among[5, :4_097], alone[0, :4_097])


@pytest.mark.full(sample=1)
@pytest.mark.parametrize("top_k", [512, 2_048])
def test_the_top_k_is_the_references_but_for_ties(top_k):
    params = params_of([4_096] if INTERPRETED else [65_536] * 8)
    reference = indexer_reference(params)
    chosen = indexer_logits(**vars(params), key_block=256).topk(top_k).indices
    last_in = reference.topk(top_k).values[:, -1]
    assert (reference.gather(1, chosen).amin(1) >= last_in - TIE * reference.std(1)).all()


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("q", lambda q: q.bfloat16()),
        ("q", lambda q: q[..., :64]),
        ("pages", lambda pages: pages[:, :8_192]),
        ("pages", lambda pages: pages.flatten()[4:8_452][None]),
        ("weights", lambda weights: weights[:, :5]),
        ("lengths", lambda lengths: lengths.long()),
        ("page_table", lambda table: table[:2]),
        ("key_block", lambda _: 32),
        ("warps", lambda _: 2),
        ("page_table", lambda table: table[:1].as_strided((1, 1), (2**31, 1))),
        ("out", lambda _: torch.empty(1, 64, device=DEVICE).expand(3, 64)),
    ],
)
def test_a_bad_argument_is_refused_by_name(name, change):
    arguments = vars(params_of([5, 7, 9]))
    with pytest.raises(ValueError, match=f"^{name}"):
        indexer_logits(**arguments | {name: change(arguments.get(name))})


def test_more_warps_than_a_block_can_feed_are_refused():
    with pytest.raises(ValueError, match="key_block and warps may be"):
        indexer_logits(**vars(params_of([5])), key_block=64, warps=8)
