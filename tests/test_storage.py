"""Every way to store queries, keys and indices gives the same attention."""

import pytest
import torch

import rapt
from cases import E4M3, KEY_FORMS, ROW_FORMS, Case, Problem, over, verify_case
from forced_kernel import falling_back
from reference import assert_same_bits

WITH_EVERY_INDEX = Case(
    q_form="gaps", first_keys=(3, 70, 0, 0), end_keys=(37, 99, 1, 20), mask="bits", mask_columns=(0, 5, 9, 1)
)


@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize("form", KEY_FORMS)
def test_forms_of_keys(backend, form, layout):
    lengths = {"uniform": (48, 48, 48, 48), "full pages": (48, 0, 160, 16)}.get(form, (37, 0, 130, 64))
    verify_case(Case(key_lengths=lengths, key_form=form, layout=layout, causal=True), backend)


@pytest.mark.parametrize("form", ROW_FORMS)
def test_forms_of_queries(backend, form):
    verify_case(Case(q_lengths=(3, 3, 3, 3) if form == "uniform" else (2, 0, 19, 1), q_form=form, causal=True), backend)


@pytest.mark.parametrize("form", ROW_FORMS)
def test_forms_of_fresh_keys(tiled_backend, form):
    lengths = (5, 5, 5, 5) if form == "uniform" else (1, 70, 0, 2)
    verify_case(Case(fresh_lengths=lengths, fresh_form=form, layout="HND", causal=True), tiled_backend)


def test_all_rows_are_one_request_by_default(backend):
    problem = Problem(Case(q_lengths=(5,), key_lengths=(77,), key_form="uniform", padding_rows=0, causal=True), backend)
    problem.verify(problem.attention(queries=None, keys=None))


@pytest.mark.parametrize("form, kv_dtype", [("last page", None), ("table", E4M3)], ids=str)
@pytest.mark.parametrize("page_size", [1, 3, 16, 64, 480])
def test_page_sizes(backend, page_size, form, kv_dtype):
    lengths = (1000, page_size + 1, page_size, 2)
    verify_case(Case(key_lengths=lengths, page_size=page_size, key_form=form, kv_dtype=kv_dtype), backend)


@pytest.mark.parametrize("layout", ["NHD", "HND"])
@over(
    {
        "combined": Case(v_place="combined"),
        "no slot axis": Case(page_size=1, slot_axis=False),
        "combined, no slot axis": Case(v_place="combined", page_size=1, slot_axis=False),
        "V is K": Case(v_place="in k"),
    }
)
def test_cache_tensors(backend, case, layout):
    verify_case(case.but(layout=layout), backend)


ONE_TOKEN = Case(q_lengths=(1,), key_lengths=(100,), key_form="table", padding_rows=0)


def verify_on_shared_pages(problem: Problem, q: torch.Tensor) -> None:
    keys = rapt.BlockTable(problem.keys.table.expand(len(q), -1), problem.keys.lengths.expand(len(q)), 16)
    out, lse = rapt.attention(q, problem.k, problem.v, rapt.Uniform(len(q), 1), keys, return_lse=True)
    for row in range(len(q)):
        problem.verify((out[row : row + 1], lse[row : row + 1]))


def test_requests_may_share_pages(backend):
    problem = Problem(ONE_TOKEN, backend)
    verify_on_shared_pages(problem, problem.q.repeat(3, 1, 1))


def test_requests_may_share_a_row_of_q(backend):
    """The prefill kernel must give way, as a tensor map cannot have a stride of 0."""
    problem = Problem(ONE_TOKEN, backend)
    with falling_back():
        verify_on_shared_pages(problem, problem.q.expand(3, -1, -1))


VIEWED = {
    "paged": Case(key_lengths=(37, 700, 1, 64)),
    "FP8, HND": Case(kv_dtype=E4M3, layout="HND", dim=64),
    "combined": Case(v_place="combined"),
    "float32 output": Case(v_place="combined", out_dtype=torch.float32),
    "ragged": Case(key_form="ragged", dtype=torch.float16),
    "fresh keys and tails": Case(fresh_lengths=(1, 3, 1, 2), dim=192, tail_dim=64, v_dim=128),
}


@over(VIEWED)
def test_strided_views_give_the_same_bits(backend, case):
    problem = Problem(case.but(views="strided"), backend)
    result = problem.attention()
    problem.verify(result)
    for got, want in zip(result, Problem(case, backend).attention(), strict=True):
        assert_same_bits(got, want)


def test_a_subclass_of_tensor_gives_the_same_bits(device):
    """Its layout is read from its attributes, as that of any tensor is before torch 2.10."""
    problem = Problem(VIEWED["paged"].but(views="strided"), device)
    plain = problem.attention()
    problem.q, problem.k, problem.v = (torch.nn.Parameter(x, False) for x in (problem.q, problem.k, problem.v))
    for got, want in zip(problem.attention(), plain, strict=True):
        assert_same_bits(got, want)
    problem.verify(plain)


@over(VIEWED)
def test_unaligned_views(device, case):
    verify_case(case.but(views="unaligned"), device)


@pytest.mark.parametrize("name", ["q", "k", "v", "out"])
def test_one_unaligned_tensor_among_aligned_ones(backend, name):
    """A kernel that needs it aligned must give way."""
    problem, unaligned = Problem(Case(), backend), Problem(Case(views="unaligned"), backend)
    with falling_back():
        if name == "out":
            problem.verify(problem.attention(unaligned.new_result()))
        else:
            problem.verify(problem.attention(**{name: getattr(unaligned, name)}))


@pytest.mark.parametrize("views", ["strided", "unaligned"])
def test_nothing_is_written_between_the_rows_of_a_result(backend, views):
    for part in Problem(Case(views=views, padding_rows=0), backend).attention():
        memory = torch.empty(0, dtype=part.dtype, device=backend).set_(part.untyped_storage())
        assert (~memory.isnan()).sum() == part.numel()


@pytest.mark.parametrize("form", ["page list", "last page", "table", "gaps"])
@pytest.mark.parametrize(
    "dtype, place",
    [
        (torch.int64, "device"),
        (torch.int32, "strided"),
        (torch.int64, "strided"),
        (torch.int32, "host"),
        (torch.int64, "host"),
    ],
    ids=str,
)
def test_index_tensors(backend, form, dtype, place):
    verify_case(WITH_EVERY_INDEX.but(key_form=form, index_dtype=dtype, index_place=place, dim=64), backend)


@pytest.mark.parametrize("name", ["indptr", "indices", "lengths"])
def test_index_tensors_may_differ_in_type_and_device(device, name):
    problem = Problem(Case(), device)
    setattr(problem.keys, name, getattr(problem.keys, name).to("cpu", torch.int64))
    problem.verify(problem.attention())
    problem.verify(problem.run(problem.plan()))


@over(
    {
        "some without keys": Case(q_lengths=(1, 1, 2), key_lengths=(0, 17, 0)),
        "some without queries": Case(q_lengths=(0, 0, 2, 0, 1, 0), key_lengths=(5, 900, 17, 0, 3, 40)),
        "no keys": Case(key_lengths=(0, 0, 0, 0), key_form="last page"),
        "no keys, but sinks": Case(key_lengths=(0, 0, 0, 0), sinks=torch.float32),
        "no key rows": Case(key_lengths=(0, 0, 0, 0), key_form="ragged", padding_rows=0, causal=True),
        "no fresh rows": Case(fresh_lengths=(0, 0, 0, 0), padding_rows=0),
        "only padding": Case(q_lengths=(0, 0, 0, 0)),
        "no query rows": Case(q_lengths=(0, 0, 0, 0), padding_rows=0),
        "no requests": Case(q_lengths=(), key_lengths=()),
        "no requests in a table": Case(q_lengths=(), key_lengths=(), key_form="table", padding_rows=0),
        "more queries than keys": Case(q_lengths=(34, 3), key_lengths=(1, 2), causal=True),
        "many padding rows": Case(padding_rows=300),
    }
)
def test_emptiness(backend, case):
    verify_case(case, backend)


def test_a_pool_and_a_table_of_no_pages(backend):
    problem = Problem(Case(key_lengths=(0, 0, 0, 0), key_form="table"), backend)
    problem.keys.table = problem.keys.table[:, :0]
    problem.verify(problem.attention(k=problem.k[:0], v=problem.v[:0]))
