"""A test that names a kernel cannot pass on another. Here the CPU is the other one."""

import pytest

import rapt
from cases import Case, Problem, over
from forced_kernel import FellBack, falling_back, insist_on

CALLS = {"one call": lambda problem: problem.attention(), "plan": lambda problem: problem.run(problem.plan())}


@pytest.fixture(autouse=True)
def insisting_on_prefill(monkeypatch):
    insist_on("prefill", monkeypatch)


@over(CALLS, "call")
def test_an_unexplained_fallback_fails(call):
    with pytest.raises(FellBack, match="prefill is forced, but the call ran as 'cpu"):
        call(Problem(Case(), "cpu"))


@over(CALLS, "call")
def test_a_known_limit_skips_by_name(call):
    with pytest.raises(pytest.skip.Exception, match="the prefill kernel does not serve RoPE"):
        call(Problem(Case(rope=rapt.Rope()), "cpu"))


@over(CALLS, "call")
def test_a_fallback_is_allowed_only_where_a_test_says_so(call):
    problem = Problem(Case(), "cpu")
    with falling_back():
        problem.verify(call(problem))
    with pytest.raises(FellBack):
        call(problem)
