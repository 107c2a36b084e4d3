"""The latent and striped kernels at the edges of their designs: tiles of heads, loading, split keys and rescaling.

A latent tile is 64 packed rows, of at most 64 or 32 heads, and a step is 64 keys. Pages that
are multiples of 16 come by TMA, unless the visible keys start off a multiple of 16. All others come by `cp.async`.

A striped tile is 16 packed rows, a step is 32 keys, and page ids are looked up for batches of 256 keys.
"""

import pytest
import torch

import rapt
from cases import E4M3, E5M2, WILD_ID, Case, Problem, captured, for_striped, is_poisoned, over, poisoned, uneven
from forced_kernel import falling_back
from reference import assert_lse_close, assert_rows_close, attend, bits_of
from staging import verify_on_streams, verify_repeats_and_replays, verify_while_most_sms_are_held
from traces import planned_items

# Each variant cuts 40 heads differently, and none into slices that fill a tile.
MLA = Case(
    q_lengths=(1, 4, 2, 3, 0, 1),
    key_lengths=(700, 130, 1, 64, 9, 0),
    kv_heads=1,
    group=40,
    dim=576,
    v_dim=512,
    v_place="in k",
    page_size=64,
    causal=True,
)
FP8 = MLA.but(kv_dtype=E4M3, kv_scales="request")
EXTEND = MLA.but(fresh_lengths=MLA.q_lengths)
LONG = MLA.but(q_lengths=(1,), key_lengths=(8192,))
SPLIT = MLA.but(q_lengths=(1, 2, 1, 4), key_lengths=(5000, 0, 17, 2500))
EDGES = (0, 1, 2, 31, 32, 33, 63, 64, 65, 95, 96, 97, 127, 128, 129, 191, 192, 193)
BATCH_EDGES = tuple(edge + by for edge in (32, 64, 224, 256, 288, 320, 512, 544) for by in (-1, 0, 1))

on_striped = pytest.mark.parametrize("latent_kernel", [pytest.param("striped", marks=pytest.mark.gpu)], indirect=True)


def crowd(requests: int, longest: int) -> Case:
    q_lengths = [(1, 1, 0, 1, 3, 1, 2)[request % 7] for request in range(requests)]
    return MLA.but(q_lengths=q_lengths, key_lengths=uneven(requests, longest))


def draw(case: Case, backend: str) -> Problem:
    """The striped kernel gets the nearest case that it can serve."""
    return Problem(for_striped(case) if backend == "striped" else case, "cpu" if backend == "cpu" else "cuda")


def verify_both_calls(problem: Problem, **resources) -> rapt.Plan:
    problem.verify(problem.attention(**resources))
    plan = problem.plan(**resources)
    problem.verify(problem.run(plan))
    return plan


def verify_on(backend: str, case: Case) -> None:
    verify_both_calls(draw(case, backend))


def reductions(problem: Problem, plan: rapt.Plan) -> int:
    return planned_items(problem.describe(plan))["reduction"]


@pytest.mark.parametrize(
    "kv_heads, group", [*((1, group) for group in (1, 5, 16, 40, 64, 65, 100, 128)), (2, 8), (2, 64)]
)
def test_heads(latent_backend, kv_heads, group):
    verify_on(latent_backend, MLA.but(kv_heads=kv_heads, group=group))


@pytest.mark.parametrize("tokens, causal", [(1, False), (2, True), (3, False), (4, True)])
def test_equally_many_tokens(latent_backend, tokens, causal):
    case = MLA.but(q_lengths=(tokens,) * 6, q_form="uniform", key_form="table", group=64, causal=causal)
    verify_on(latent_backend, case)


@over(
    {
        **{f"pages of {size}": MLA.but(page_size=size) for size in (1, 3, 16, 32, 256, 480)},
        "slots": MLA.but(page_size=1, slot_axis=False, tail_dim=64, dtype=torch.float16),
        "ragged": MLA.but(key_form="gaps", q_form="gaps"),
        "float16, last pages": MLA.but(dtype=torch.float16, key_form="last page", index_place="host"),
        "strided table": MLA.but(views="strided", key_form="table", index_place="strided", index_dtype=torch.int64),
        "strided tails": MLA.but(views="strided", tail_dim=64),
        "strided tails, pages of 5": MLA.but(views="strided", tail_dim=64, page_size=5),
        "HND": MLA.but(layout="HND", kv_heads=2, page_size=32),
        "e4m3": FP8,
        "e4m3 tails, pages of 1": FP8.but(tail_dim=64, page_size=1, kv_scales="float"),
        "e4m3 rows, float16": FP8.but(key_form="ragged", dtype=torch.float16, views="strided"),
        "e5m2, two KV heads": FP8.but(kv_dtype=E5M2, kv_heads=2, page_size=16),
        "e5m2 tails, float16": FP8.but(kv_dtype=E5M2, dtype=torch.float16, tail_dim=64),
    }
)
def test_ways_of_loading(latent_backend, case):
    verify_on(latent_backend, case)


@pytest.mark.parametrize(
    "dim, tail_dim, v_dim",
    [
        (576, 64, 512),
        (512, 0, 512),
        (320, 0, 256),
        (320, 64, 256),
        (264, 0, 264),
        (568, 0, 72),
        (544, 32, 504),
        (336, 8, 200),
    ],
)
def test_channels(latent_backend, dim, tail_dim, v_dim):
    """In strided views, NaN follows each head."""
    case = MLA.but(dim=dim, tail_dim=tail_dim, v_dim=v_dim, views="strided")
    for page_size in (64, 3):
        verify_on(latent_backend, case.but(page_size=page_size))


@over(
    {
        "pages of 64": MLA,
        "pages of 32": MLA.but(page_size=32, causal=False),
        "pages of 1": MLA.but(page_size=1),
        "ragged": MLA.but(key_form="gaps"),
        "e4m3": FP8,
        "then fresh keys": MLA.but(fresh_lengths=EDGES[5:] + EDGES[:5], fresh_form="gaps"),
    }
)
def test_lengths_around_boxes_and_steps(latent_backend, case):
    verify_on(latent_backend, case.but(q_lengths=(1, 2) * 9, key_lengths=EDGES))


@on_striped
@over(
    {
        "pages of 64": MLA,
        "pages of 1, float16": MLA.but(page_size=1, dtype=torch.float16, index_dtype=torch.int64),
        "V apart": MLA.but(v_place="apart", page_size=3),
        "mask": MLA.but(mask="bits", key_form="table"),
        "from the second key on": MLA.but(first_keys=(1,) * len(BATCH_EDGES)),
        "then fresh keys": MLA.but(fresh_lengths=(1, 33, 256, 2) * 6, page_size=5),
    }
)
def test_unsplit_lengths_around_batches_of_page_ids(latent_kernel, case):
    """On all SMs, most items are their block's first, which starts from a guess. On two, most follow another."""
    problem = draw(case.but(q_lengths=(1, 2) * 12, key_lengths=BATCH_EDGES, group=8), latent_kernel)
    too_small_to_split = torch.empty(16, dtype=torch.uint8, device="cuda")
    for max_sms in (None, 2):
        assert reductions(problem, verify_both_calls(problem, scratch=too_small_to_split, max_sms=max_sms)) == 0


@over(
    {
        "pages of 64": MLA,
        "pages of 1, float16": MLA.but(page_size=1, dtype=torch.float16),
        "e4m3, sinks": FP8.but(sinks=torch.float32),
        "V apart": MLA.but(v_place="apart"),
    }
)
def test_jobs_without_keys_between_jobs_with_keys(latent_kernel, case):
    """Only a latent job with steps takes a slot of the ring for its Q. Three tokens over one key begin without any."""
    key_lengths = (0, 1, 0, 0, 64, 65, 0, 200, 7, 130, 0) * 3
    problem = draw(case.but(q_lengths=(1, 3, 1) * 11, key_lengths=key_lengths), latent_kernel)
    for max_sms in (1, 3):
        verify_both_calls(problem, max_sms=max_sms)


@over(
    {
        "drafts": EXTEND.but(page_size=1, slot_axis=False),
        "tails": EXTEND.but(tail_dim=64, views="strided", dtype=torch.float16),
        "scales by source": EXTEND.but(kv_scales="float"),
        "e4m3, scales by source": EXTEND.but(kv_dtype=E4M3, kv_scales="request", page_size=1),
        "e4m3, unscaled fresh keys": EXTEND.but(kv_dtype=E4M3, kv_scales="float", fresh_scales=False),
        "first key in either source": EXTEND.but(first_keys=(37, 132, 0, 64, 0, 0)),
        "end key in either source": EXTEND.but(end_keys=(700, 77, 2, 66, 9, 0)),
        "mask over fresh keys": EXTEND.but(mask="bytes", mask_fresh_only=True),
    }
)
def test_fresh_keys(latent_backend, case):
    verify_on(latent_backend, case)


@over(
    {
        "slots": MLA.but(page_size=1, slot_axis=False),
        "16 heads, tails": MLA.but(group=16, tail_dim=64),
        "5 heads, window": MLA.but(group=5, window_left=100, dtype=torch.float16),
        "e4m3, scales by source": FP8,
    }
)
def test_long_extends(latent_kernel, case):
    new = (333, 1, 64, 0, 130)
    verify_on(latent_kernel, case.but(q_lengths=new, fresh_lengths=new, key_lengths=(1000, 3000, 0, 50, 63)))


@over(
    {
        "window": MLA.but(window_left=100),
        "window from a multiple of 32": MLA.but(window_left=699 - 32 * 7),
        "window of 0": MLA.but(window_left=0, page_size=1),
        "both windows": MLA.but(causal=False, window_left=40, window_right=1, key_form="ragged"),
        "first keys": MLA.but(first_keys=(517, 130, 0, 33, 0, 0)),
        "first keys at multiples of 32": MLA.but(first_keys=(96, 64, 0, 32, 0, 0)),
        "end keys": MLA.but(first_keys=(64, 3, 0, 0, 0, 0), end_keys=(601, 96, 0, 33, 9, 0)),
        "mask of bools": MLA.but(mask="bool"),
        "mask of bits": MLA.but(mask="bits", mask_columns=(3, 0, 8, 13, 1, 2), page_size=16),
        "negative scale": MLA.but(scale=-0.05),
        "scale of 0": MLA.but(scale=0.0),
        "soft cap": MLA.but(soft_cap=1.5),
        "sinks": MLA.but(sinks=torch.float32),
        "alibi": MLA.but(alibi_slopes=torch.float32),
        "all at once": FP8.but(
            mask="bytes",
            window_left=300,
            soft_cap=8.0,
            sinks=torch.bfloat16,
            alibi_slopes=torch.float16,
            alibi_by_row=True,
            temperature_length=48,
        ),
        "peaked scores": MLA.but(scale=1.0, dtype=torch.float16),
        "peaked beside flat scores": FP8.but(q_magnitudes=(20.0, 0.0, 1.0)),
    }
)
def test_options(latent_backend, case):
    verify_on(latent_backend, case)


@over(
    {
        **{f"{length} keys": LONG.but(key_lengths=(length,)) for length in (300, 1000, 2500, 8192)},
        "a step per SM": LONG.but(key_lengths=(132 * 64,), group=16, sinks=torch.float32),
        "one head": LONG.but(group=1, page_size=1, dtype=torch.float16),
        "32768 keys, 128 heads": LONG.but(key_lengths=(32768,), group=128, key_form="table"),
        "32768 keys, drafts": LONG.but(key_lengths=(32768,), q_lengths=(4,), group=16, tail_dim=64),
        "320/256": LONG.but(dim=320, v_dim=256, key_form="ragged", views="strided"),
        "long and short requests": SPLIT.but(sinks=torch.float32),
        "splits that a mask leaves empty": SPLIT.but(mask="bits"),
        "in a window": SPLIT.but(window_left=2100, first_keys=(3200, 0, 3, 0)),
        "e4m3, then fresh keys": SPLIT.but(fresh_lengths=(600, 2, 0, 4), kv_dtype=E4M3, kv_scales="request"),
    }
)
def test_split_keys(latent_kernel, case):
    verify_on(latent_kernel, case)


@over({"16 rows": LONG.but(group=16), "3 rows, sinks": LONG.but(group=3, sinks=torch.float32, dtype=torch.float16)})
def test_few_and_many_splits(latent_kernel, case):
    """The more splits there are, the more lanes share a vector of the combine."""
    problem = draw(case.but(key_lengths=(14_000,)), latent_kernel)
    for max_sms in (2, 7, 9, 17, 33, 65, None):
        assert reductions(problem, verify_both_calls(problem, max_sms=max_sms)) > 1


@over({"V in K": MLA, "V apart, window": MLA.but(v_place="apart", window_left=1200)})
def test_whole_units_between_the_splits_of_two_others(latent_kernel, case):
    problem = draw(case.but(q_lengths=(1,) * 20, key_lengths=(1500, 40, 0, 300) * 5), latent_kernel)
    for max_sms in (4, 9, 12):
        verify_both_calls(problem, max_sms=max_sms)


# `rapt.attention` plans up to 256 requests inside the kernel.
@over(
    {
        "40": crowd(40, longest=8000).but(group=128),
        "200": crowd(200, longest=1500).but(kv_dtype=E4M3, kv_scales="request"),
        "256": crowd(256, longest=1500).but(page_size=1, tail_dim=64),
        "257": crowd(257, longest=1500).but(key_form="table", group=64),
        "700": crowd(700, longest=300).but(page_size=32, fresh_lengths=uneven(700, 70, seed=1)),
    }
)
def test_many_uneven_requests(latent_kernel, case):
    verify_on(latent_kernel, case)


@over(
    {
        "rising too slowly to rescale at each step": lambda along: 24 * along,
        "rising fast": lambda along: 400 * along,
        "falling": lambda along: -60 * along,
        "ever higher peaks": lambda along: 40 * along * (torch.arange(len(along)) % 397 == 5),
        "rising from below -1000": lambda along: 2000 * (along - 1),
    },
    "trend",
)
def test_scores_that_move_along_a_row(latent_backend, trend):
    """The last channel, which is no part of V, adds the trend to the logits, times a gain that differs between rows.

    Q and K hold eighths, so that even the largest dot products are exact in float32.
    """
    device = "cpu" if latent_backend == "cpu" else "cuda"
    queries, keys = (torch.randn(*rows, 576).mul(8).round().div(8) for rows in ((2, 40), (4000, 1)))
    queries[..., -1] = torch.arange(80).view(2, 40) % 9 / 8
    keys[:, 0, -1] = (16 * trend(torch.linspace(0, 1, len(keys)))).round()
    too_small_to_split = torch.empty(16, dtype=torch.uint8, device=device)
    for dtype in (torch.bfloat16, torch.float16):
        q, k = queries.to(device, dtype), keys.to(device, dtype)
        want_out, want_lse = attend(q, k, k[..., :512], causal=True, scale=1 / 16)
        for scratch in (too_small_to_split, None):
            out, lse = rapt.attention(q, k, k[..., :512], causal=True, scale=1 / 16, return_lse=True, scratch=scratch)
            assert_rows_close(out, want_out, dtype)
            assert_lse_close(lse, want_lse, dtype)


def test_empty_lse(latent_backend):
    problem = draw(SPLIT.but(mask="bits", padding_rows=0), latent_backend)
    result = problem.attention(empty_lse=torch.inf)
    is_empty = problem.expected.lse == -torch.inf
    assert torch.equal(result.lse == torch.inf, is_empty)
    result.lse[is_empty] = -torch.inf
    problem.verify(result)


@pytest.mark.parametrize("size", [0, 600_000, 5_000_000])
def test_little_scratch_is_enough_and_never_exceeded(latent_kernel, size):
    problem = draw(SPLIT, latent_kernel)
    memory = poisoned((size + (40 << 20),), torch.uint8, problem.device)
    problem.verify(problem.attention(scratch=memory[:size]))
    problem.verify(problem.run(problem.plan(scratch=memory[:size])))
    assert is_poisoned(memory[size:])


@pytest.mark.parametrize("offset", [16, 112])
def test_scratch_need_not_begin_a_cache_line(latent_kernel, offset):
    """Partial results are discarded by whole lines, which must hold nothing of the caller's or of another block's."""
    problem = draw(SPLIT, latent_kernel)
    memory = poisoned((40 << 20,), torch.uint8, problem.device)
    problem.verify(problem.attention(scratch=memory[offset:]))
    assert is_poisoned(memory[:offset])


def test_scratch_and_lse_may_be_absent(latent_kernel):
    problem = draw(SPLIT, latent_kernel)
    problem.verify(problem.attention(problem.new_result()._replace(lse=None), scratch=None))
    problem.verify(problem.run(problem.plan(scratch=None), problem.new_result()._replace(lse=None)))


@over(
    {
        "pages of 64": MLA.but(key_lengths=(700, 300, 1, 64, 9, 0)),
        "pages of 3, tails": MLA.but(page_size=3, tail_dim=64),
        "pages of 1, V apart": MLA.but(page_size=1, v_place="apart"),
        "split, e4m3": FP8.but(key_lengths=(700, 9000, 1, 64, 9, 0), page_size=32),
    }
)
def test_a_bad_page_id_spoils_only_its_request(latent_kernel, case):
    problem = draw(case.but(index_dtype=torch.int64), latent_kernel)
    seen_by_every_row = problem.keys.indptr[1] + 3
    for page_id in (len(problem.k), -1, WILD_ID, 2**32):
        problem.keys.indices[seen_by_every_row] = page_id
        for call in (problem.attention, lambda: problem.run(problem.plan())):
            result = call()
            with pytest.raises(ValueError, match="keys: request 1"):
                rapt.check()
            problem.verify(result, faulty=[1])


def test_a_length_beyond_the_table_spoils_only_its_request(latent_kernel):
    problem = draw(SPLIT.but(key_form="table"), latent_kernel)
    problem.keys.lengths[3] = problem.keys.table.shape[1] * 64 + 1
    for call in (problem.attention, lambda: problem.run(problem.plan())):
        result = call()
        with pytest.raises(ValueError, match=r"keys\.lengths: .* request 3"):
            rapt.check()
        problem.verify(result, faulty=[3])


@pytest.mark.parametrize("page_size", [64, 1])
def test_a_call_on_nan_leaves_nothing_behind(latent_kernel, page_size):
    """A short step must not multiply its zero weights with what an earlier call left in shared memory."""
    problem = draw(crowd(200, longest=300).but(page_size=page_size), latent_kernel)
    plan, nan = problem.plan(), poisoned(problem.k.shape, problem.k.dtype, problem.device)
    assert problem.run(plan, k=nan, v=nan[..., :512]).out[0].isnan().all()
    problem.verify(problem.run(plan))


@pytest.mark.parametrize("planned", [False, True], ids=["one call", "plan"])
@over({"split": SPLIT, "300 requests": crowd(300, longest=1500)})
def test_repeats_and_replays_give_the_same_bits(latent_kernel, case, planned):
    verify_repeats_and_replays(draw(case, latent_kernel), planned)


def test_a_graph_of_run_follows_updates(latent_kernel):
    problems = [draw(case, latent_kernel) for case in (MLA, SPLIT, crowd(300, longest=200), LONG, MLA)]
    q = max((problem.q for problem in problems), key=len).clone()
    k = max((problem.k for problem in problems), key=len).clone()
    plan, result = problems[0].plan(), problems[2].new_result()
    graph = captured(lambda: plan.run(q, k, k[..., :512], **result._asdict()))
    for problem in problems:
        for held, tensor in ((q, problem.q), (k, problem.k)):
            held.fill_(torch.nan)[: len(tensor)] = tensor
        for part in result:
            bits_of(part).fill_(-1)
        problem.update(plan)
        graph.replay()
        problem.verify(result)


def test_split_keys_while_another_stream_holds_most_sms(latent_kernel):
    verify_while_most_sms_are_held(draw(LONG, latent_kernel), blocks_per_sm=2 if latent_kernel == "striped" else 1)


def test_split_calls_on_several_streams_do_not_wait_for_each_other(latent_kernel):
    """Each call wants every SM, so each may start with only some of its blocks."""
    problems = [draw(LONG.but(key_lengths=(20_000,), seed=seed), latent_kernel) for seed in range(3)]
    verify_on_streams(problems, [torch.cuda.Stream(priority=-priority) for priority in range(3)])


@pytest.mark.gpu
@over(
    {
        "16 heads, drafts": MLA.but(q_lengths=(4,) * 32, key_lengths=(2048,) * 32, group=16),
        "128 heads, table": MLA.but(q_lengths=(1,) * 32, key_lengths=(2048,) * 32, group=128, key_form="table"),
        "tails, e4m3, pages of 1": FP8.but(tail_dim=64, page_size=1, q_lengths=(1,) * 32, key_lengths=(2048,) * 32),
        "a long extend": MLA.but(q_lengths=(500,), fresh_lengths=(500,), key_lengths=(100,), group=16),
        "300 requests": crowd(300, longest=1000).but(group=128),
    }
)
def test_large_mla_goes_to_the_latent_kernel_by_default(hopper, case):
    assert Problem(case, "cuda").kernel().startswith("latent")


@pytest.mark.gpu
@pytest.mark.parametrize("tokens, kernel", [(1, "latent"), (2, "latent-32"), (3, "latent")])
def test_drafts_that_fill_narrow_tiles_get_those_by_default(hopper, tokens, kernel):
    case = MLA.but(q_lengths=(tokens,) * 8, key_lengths=(4096,) * 8, group=128, padding_rows=0)
    problem = Problem(case, "cuda")
    assert problem.describe(verify_both_calls(problem, max_sms=64)).startswith(f"{kernel}:")


@pytest.mark.gpu
@pytest.mark.parametrize("kv_dtype", [None, E4M3], ids=str)
def test_tiny_mla_goes_to_the_striped_kernel_by_default(runnable_kernels, kv_dtype):
    if "striped" not in runnable_kernels:
        pytest.skip("this build has no striped kernel for this GPU")
    case = LONG.but(key_lengths=(30,), group=16, page_size=16, padding_rows=0, kv_dtype=kv_dtype)
    assert Problem(case, "cuda").kernel() == "striped"


@on_striped
@over(
    {
        "e5m2": (FP8.but(kv_dtype=E5M2), False),
        "e4m3 with V apart": (FP8.but(v_place="apart"), False),
        "scales by source": (EXTEND.but(kv_scales="float"), False),
        "batch-invariant": (MLA, True),
    },
    "case, batch_invariant",
)
def test_what_the_striped_kernel_cannot_serve_goes_to_another(latent_kernel, case, batch_invariant):
    problem = Problem(case, "cuda")
    with falling_back():
        plan = verify_both_calls(problem, batch_invariant=batch_invariant)
    assert problem.describe(plan).startswith(("latent", "general"))


@pytest.mark.gpu
@pytest.mark.parametrize("latent_kernel", ["latent", "striped"], indirect=True)
@over(
    {
        "V of 576": MLA.but(v_dim=576),
        "V of an odd size": MLA.but(v_dim=500),
        "a long tail": MLA.but(tail_dim=128, v_dim=448),
        "unaligned": MLA.but(views="unaligned"),
        "float32 output": MLA.but(out_dtype=torch.float32),
        "rope": MLA.but(rope=rapt.Rope(), dtype=torch.float16),
    }
)
def test_what_neither_can_serve_goes_to_the_general_kernel(latent_kernel, case):
    problem = Problem(case, "cuda")
    assert problem.kernel() == "general"
    with falling_back():
        problem.verify(problem.attention())


APART = MLA.but(v_place="apart")


@over(
    {
        "pages of 64": APART,
        "step edges, pages of 1": APART.but(q_lengths=(1,) * len(EDGES), key_lengths=EDGES, page_size=1),
        "split": SPLIT.but(v_place="apart"),
        "e4m3, pages of 3": FP8.but(v_place="apart", page_size=3, views="strided"),
        "extend, pages of 1": SPLIT.but(v_place="apart", page_size=1, fresh_lengths=SPLIT.q_lengths, dim=512),
        "extend, ragged, window": APART.but(fresh_lengths=MLA.q_lengths, key_form="ragged", window_left=70),
        "e4m3, tails, fresh keys": FP8.but(v_place="apart", tail_dim=64, fresh_lengths=MLA.q_lengths),
        "V wider than K": APART.but(dim=272, dtype=torch.float16),
        "narrow V": APART.but(dim=320, v_dim=72, kv_heads=2, group=8),
        "many jobs for each block": crowd(300, longest=200).but(v_place="apart"),
    }
)
def test_values_apart_from_keys(latent_backend, case):
    verify_on(latent_backend, case)


@pytest.mark.gpu
def test_fresh_values_apart_from_their_keys_are_read(hopper):
    """A cached V inside K says nothing of the fresh V."""
    problem = Problem(EXTEND.but(kv_scales="float"), "cuda")
    problem.run_options["fresh_v"] = problem.run_options["fresh_v"] * 2
    problem.run_options["fresh_v_scale"] /= 2
    problem.verify(problem.attention())
