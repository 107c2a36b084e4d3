"""With `batch_invariant`, a request's bits depend neither on its batch nor on how it is run."""

import pytest
import torch

import doors
import rapt
from cases import E4M3, WITHOUT_INVARIANCE, Case, Result, captured, is_poisoned, offsets_of, over, poisoned, uneven
from problems import Crafted, assert_same_results
from reference import assert_same_bits, bits_of
from routes import DOORS, KERNELS, Route, along, cases_along, on_gpu, taking
from traces import planned_items

pytestmark = pytest.mark.usefixtures("several_threads")  # one thread would cut every batch alike

VARIABLE = "RAPT_BATCH_INVARIANT"
ON = {"batch_invariant": True}

TOKEN = Case(q_lengths=(1,), key_lengths=(9001,), causal=True, padding_rows=0, sampled_queries=8)
CHUNK = TOKEN.but(q_lengths=(150,), key_lengths=(5000,))
MLA = TOKEN.but(key_lengths=(5000,), kv_heads=1, group=40, dim=576, v_dim=512, v_place="in k", page_size=64)
REQUESTS = {
    "one token": TOKEN,
    "one token over few keys": TOKEN.but(key_lengths=(37,), dim=64),
    "a draft": TOKEN.but(q_lengths=(4,), group=7, dtype=torch.float16, sinks=torch.float32),
    "a draft too long for decode": TOKEN.but(q_lengths=(9,), dim=256, key_lengths=(4000,)),
    "a chunk of a prompt": CHUNK,
    "MLA": MLA,
    "MLA draft": MLA.but(q_lengths=(3,), group=16, tail_dim=64),
    "192/128": CHUNK.but(q_lengths=(40,), dim=192, v_dim=128, key_form="ragged"),
    "an odd size": TOKEN.but(q_lengths=(2,), dim=68),
    "FP8": TOKEN.but(kv_dtype=E4M3, kv_scales="head", key_form="table"),
    "a window": TOKEN.but(q_lengths=(2,), window_left=3000),
    "fresh keys": TOKEN.but(q_lengths=(3,), fresh_lengths=(3,), page_size=1),
    "fresh keys beside FP8, a window": TOKEN.but(
        q_lengths=(40,), fresh_lengths=(40,), kv_dtype=E4M3, dim=256, window_left=700
    ),
    "MLA over FP8": MLA.but(q_lengths=(2,), group=20, kv_dtype=E4M3, kv_scales="float"),
}

# The queries and keys of the requests before and after it.
PROMPT, LONG, IDLE, EMPTY = (129, 129), (1, 12_000), (0, 50), (1, 0)
COMPANY = {
    "before a prompt": ([], [PROMPT]),
    "after decodes": ([LONG, (1, 5), (1, 700), EMPTY], []),
    "among all kinds": ([PROMPT, IDLE, (2, 3000), EMPTY], [(40, 1500), LONG, (1, 1)]),
}
CROWD = [(1, length) for length in uneven(150, 200)]

unforced = [Route(doors.ATTENTION, kernel) for kernel in ("cpu", "default")]
forced = [route for route in KERNELS if route.kernel not in WITHOUT_INVARIANCE]


@pytest.fixture(autouse=True)
def variable_unset(monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)


def batch_around(case: Case, before=(), after=()) -> Case:
    q_lengths, key_lengths = zip(*before, (*case.q_lengths, *case.key_lengths), *after, strict=True)
    return case.but(q_lengths=q_lengths, key_lengths=key_lengths, fresh_lengths=case.fresh_lengths and q_lengths)


class Company(Crafted):
    """A batch whose request number `place` has numbers that do not depend on the others."""

    def __init__(self, case: Case, device: str, place: int) -> None:
        random = torch.Generator(device).manual_seed(2)

        def plant(name, values, offsets):
            own = values[offsets[place] : offsets[place + 1]]
            own.copy_(torch.randn(own.shape, generator=random, device=device))

        super().__init__(case, device, plant)
        self._own_rows = slice(*offsets_of(case.q_lengths)[place : place + 2])

    def own(self, result: Result) -> Result:
        return Result(*(part if part is None else part[self._own_rows] for part in result))


def draw(route: Route, case: Case, before=(), after=()) -> Company:
    return route.draw(batch_around(case, before, after), Company, place=len(before))


def bits_alone(route: Route, case: Case) -> Result:
    problem = draw(route, case)
    result = problem.attention(**ON)
    problem.verify(result)
    return result


def both_calls(problem: Company, **options) -> list[Result]:
    return [problem.attention(**options), problem.run(problem.plan(**options))]


def verify_company(route: Route, case: Case) -> None:
    want = bits_alone(route, case)
    for neighbours in [([], []), *COMPANY.values()]:
        problem = draw(route, case, *neighbours)
        one_call, planned = both_calls(problem, **ON)
        problem.verify(one_call)
        assert_same_results(planned, one_call)
        assert_same_results(problem.own(one_call), want)
    problem = draw(route, case, CROWD, CROWD)  # too many for the blocks to plan by themselves
    for result in both_calls(problem, **ON):
        assert_same_results(problem.own(result), want)


@cases_along(unforced, REQUESTS)
def test_neighbours_and_place_do_not_matter(route, case):
    verify_company(route, case)


@cases_along(on_gpu(forced), {"one token": TOKEN, "a chunk of a prompt": CHUNK})
def test_a_forced_kernel_is_invariant_too(route, case):
    verify_company(route, case)


def differ(a: Result, b: Result) -> bool:
    return any(x is not None and not torch.equal(bits_of(x), bits_of(y)) for x, y in zip(a, b, strict=True))


@along(unforced)
def test_the_default_mode_is_not_invariant(route):
    """Otherwise the tests above would show nothing."""
    problems = [draw(route, TOKEN, *neighbours) for neighbours in [([], []), *COMPANY.values()]]
    alone, *others = (problem.own(problem.attention()) for problem in problems)
    assert any(differ(result, alone) for result in others)


@along([*forced, unforced[1]])
def test_long_requests_are_still_split(route):
    problem = draw(route, TOKEN.but(key_lengths=(40_000,), kv_heads=1))
    plan = problem.plan(**ON)
    assert planned_items(problem.describe(plan))["reduction"] > 0
    problem.verify(problem.run(plan))


@cases_along(unforced, REQUESTS)
def test_the_form_of_queries_and_hints_do_not_matter(route, case):
    want, tokens = bits_alone(route, case), case.q_lengths[0]
    twins = [(tokens, 300), (tokens, 2000)]
    for change in ({"q_form": "uniform"}, {"index_place": "host"}):
        problem = draw(route, case.but(**change), twins)
        for result in both_calls(problem, **ON):
            assert_same_results(problem.own(result), want)
    problem = draw(route, case, [PROMPT], [EMPTY])
    for max_q_len in (1, max(tokens, PROMPT[0]), 100_000):
        for result in both_calls(problem, max_q_len=max_q_len, **ON):
            assert_same_results(problem.own(result), want)


@cases_along(unforced, REQUESTS)
def test_scratch_and_sms_do_not_matter(route, case):
    problem = draw(route, case, [PROMPT], [(1, 3000)])
    want = problem.attention(**ON)
    problem.verify(want)
    memory = poisoned((4 << 20,), torch.uint8, route.device)
    choices = [{"scratch": scratch} for scratch in (None, memory[:16], memory[:300_000])]
    choices += [{"max_sms": max_sms} for max_sms in ((1, 2) if route.device == "cpu" else (1, 7, 131))]
    for resources in choices:
        for result in both_calls(problem, **resources, **ON):
            assert_same_results(result, want)
    assert is_poisoned(memory[300_000:])


@along(unforced)
def test_a_batch_with_more_chunks_than_any_scratch_holds(route):
    """All requests are the same one, on the same pages."""
    case, count = TOKEN.but(key_form="table"), 600 if route.device == "cuda" else 40
    want, problem = bits_alone(route, case), draw(route, case)
    keys = rapt.BlockTable(problem.keys.table.expand(count, -1), problem.keys.lengths.expand(count), case.page_size)
    operands = (problem.q.repeat(count, 1, 1), problem.k, problem.v, rapt.Uniform(count, 1), keys)
    for got, part in zip(rapt.attention(*operands, causal=True, return_lse=True, **ON), want, strict=True):
        assert_same_bits(got, part.expand_as(got))


@over({name: REQUESTS[name] for name in ("one token", "a chunk of a prompt", "MLA")})
def test_the_number_of_cpu_threads_does_not_matter(case):
    want, problem = bits_alone(unforced[0], case), draw(unforced[0], case)
    for count in (1, 2, 7):
        torch.set_num_threads(count)
        assert_same_results(problem.attention(**ON), want)


@cases_along(unforced[1:], REQUESTS)
def test_capture_does_not_matter(route, case):
    want, problem = bits_alone(route, case), draw(route, case, [PROMPT], [(1, 3000)])
    plan, results = problem.plan(**ON), [problem.new_result() for _ in range(2)]

    def both():
        problem.attention(results[0], scratch=None, **ON)
        problem.update(plan)
        problem.run(plan, results[1])

    graph = captured(both)
    for _ in range(2):
        for result in results:
            result.out.fill_(torch.nan)
        graph.replay()
        for result in results:
            problem.verify(result)
            assert_same_results(problem.own(result), want)


@along(unforced)
def test_a_plan_stays_invariant_through_updates(route):
    want, plan = bits_alone(route, TOKEN), draw(route, CHUNK).plan(**ON)
    for neighbours in [*COMPANY.values(), (CROWD, CROWD), ([], [])]:
        problem = draw(route, TOKEN, *neighbours)
        problem.update(plan)
        assert_same_results(problem.own(problem.run(plan)), want)


def telling_case(route: Route) -> Case:
    """Some doors give no LSE, and 16 bits of output would hide the order of the CPU's sums."""
    return TOKEN.but(scale=0.07, dtype=torch.float32 if route.device == "cpu" else torch.bfloat16)


def companies(route: Route, case: Case) -> list[Company]:
    batches = [([], []), *COMPANY.values()]
    return [draw(route, case, *neighbours) for neighbours in batches if route.fit(batch_around(case, *neighbours))]


@along(taking(TOKEN, [*DOORS, *unforced, *(Route(doors.PLAN, route.kernel) for route in unforced)]))
def test_the_variable_reaches_every_door(route, monkeypatch):
    problems = companies(route, telling_case(route))
    want = problems[0].attention(**ON)
    assert any(not torch.equal(problem.own(route.call(problem)).out, want.out) for problem in problems)
    monkeypatch.setenv(VARIABLE, "1")
    results = [route.call(problem) for problem in problems]
    assert_same_bits(results[0].out, want.out)
    for problem, result in zip(problems, results, strict=True):
        problem.verify(result)
        assert_same_results(problem.own(result), results[0])


@pytest.mark.parametrize("value", ["0", ""])
@along(unforced)
def test_the_variable_may_be_off_and_the_argument_still_counts(route, value, monkeypatch):
    problem = draw(route, TOKEN, *COMPANY["after decodes"])
    default, invariant = problem.attention(), problem.attention(**ON)
    assert differ(default, invariant)
    monkeypatch.setenv(VARIABLE, value)
    assert_same_results(problem.attention(), default)
    assert_same_results(problem.attention(**ON), invariant)


@pytest.mark.parametrize("value", ["true", "2", " 1"])
def test_other_values_of_the_variable_are_refused(value, monkeypatch):
    problem = draw(unforced[0], TOKEN.but(key_lengths=(5,)))
    monkeypatch.setenv(VARIABLE, value)
    for call in (problem.attention, problem.plan):
        with pytest.raises(ValueError, match=VARIABLE):
            call()


@over({"fixed_split_size": {"fixed_split_size": 64}, "disable_split_kv": {"disable_split_kv": True}}, "option")
@along(route for route in DOORS if route.door in (doors.DECODE, doors.PAGED, doors.RAGGED))
def test_flashinfers_options_turn_it_on_for_one_plan(route, option):
    problems, call = companies(route, telling_case(route)), route.open()
    want, defaults = problems[0].attention(**ON), [call(problem) for problem in problems]
    assert any(not torch.equal(p.own(result).out, want.out) for p, result in zip(problems, defaults, strict=True))
    for problem, default in zip(problems, defaults, strict=True):
        result = call(problem, **option)
        problem.verify(result)
        assert_same_bits(problem.own(result).out, want.out)
        assert_same_results(call(problem), default)
