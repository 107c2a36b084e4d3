"""Bad values in index tensors: refused at once where the host sees them, contained and reported where it does not."""

import re
from collections.abc import Callable, Sequence
from operator import attrgetter
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

import rapt
from cases import WILD_ID, Case, Problem, Result, is_poisoned, over

# The requests list 3, 95, 1 and 5 pages from a pool of 106. On a GPU the second is split.
PAGED = Case(key_lengths=(37, 1500, 1, 64), dim=64, padding_rows=0)
RAGGED = PAGED.but(key_form="ragged")
TABLE = PAGED.but(key_form="table")
LAST_PAGE = PAGED.but(key_form="last page")
FRESH = PAGED.but(fresh_lengths=(1, 3, 1, 2), fresh_form="ragged")
MASKED = PAGED.but(mask="bytes", mask_columns=(0, 1, 2, 3))
BOUNDED = PAGED.but(first_keys=(0, 9, 0, 0), end_keys=PAGED.key_lengths)
CROWD = PAGED.but(q_lengths=(*PAGED.q_lengths, *(0,) * 300), key_lengths=(*PAGED.key_lengths, *(0,) * 300))


class Fault(NamedTuple):
    case: Case
    spoil: Callable[[Problem], None]
    message: str
    requests: Sequence[int]  # whose rows become NaN


def setting(path: str, index, value: int):
    def spoil(problem):
        batch = SimpleNamespace(queries=problem.queries, keys=problem.keys, **problem.batch_options)
        attrgetter(path)(batch)[index] = value

    return spoil


def drop_query_row(problem):
    problem.q = problem.q[:-1]


def drop_key_row(problem):
    problem.k, problem.v = problem.k[:-1], problem.v[:-1]


def drop_fresh_row(problem):
    problem.run_options |= {name: problem.run_options[name][:-1] for name in ("fresh_k", "fresh_v")}


def drop_mask_byte(problem):
    mask = problem.batch_options["mask"]
    mask.data = mask.data[:-1]


FAULTS = {
    "page id just outside the pool": Fault(PAGED, setting("keys.indices", 2, 106), "keys: request 0 .* 106", [0]),
    "negative page id": Fault(PAGED, setting("keys.indices", 98, -1), "keys: request 2 .* -1", [2]),
    "page id in a split request": Fault(PAGED, setting("keys.indices", 60, WILD_ID), "keys: request 1", [1]),
    "page id beyond 32 bits": Fault(
        PAGED.but(index_dtype=torch.int64), setting("keys.indices", 0, 2**32), "keys: request 0", [0]
    ),
    "page id of one key": Fault(PAGED.but(page_size=1), setting("keys.indices", 21, WILD_ID), "keys: request 0", [0]),
    "page id in a table": Fault(TABLE, setting("keys.table", (3, 3), WILD_ID), "keys: request 3", [3]),
    "length beyond the pages": Fault(PAGED, setting("keys.lengths", 0, 49), "keys.lengths: .* request 0", [0]),
    "length in a large batch": Fault(CROWD, setting("keys.lengths", 2, 17), "keys.lengths: .* request 2", [2]),
    "length beyond the table": Fault(TABLE, setting("keys.lengths", 3, 96 * 16 + 1), "keys.lengths: .* request 3", [3]),
    "negative length": Fault(TABLE, setting("keys.lengths", 1, -1), "keys.lengths: .* request 1", [1]),
    "empty last page": Fault(LAST_PAGE, setting("keys.last_page_lengths", 1, 0), "keys.last_page_lengths", [1]),
    "overfull last page": Fault(LAST_PAGE, setting("keys.last_page_lengths", 0, 17), "keys.last_page_lengths", [0]),
    "key offsets that decrease": Fault(PAGED, setting("keys.indptr", 4, 98), "keys.indptr: .* request 3", [3]),
    "key offsets beyond the list": Fault(PAGED, setting("keys.indptr", 4, 106), "keys.indptr: .* request 3", [3]),
    "negative key offset": Fault(RAGGED, setting("keys.indptr", 0, -1), "keys.indptr: .* request 0", [0]),
    "query offsets that decrease": Fault(
        PAGED.but(q_lengths=(1, 3, 1, 0)), setting("queries", 4, 4), "queries.indptr: .* request 3", []
    ),
    "query length beyond the rows": Fault(
        PAGED.but(q_lengths=(1, 0, 1, 2), q_form="gaps"), setting("queries.lengths", 1, 3), "queries.lengths", []
    ),
    "wild query offset": Fault(PAGED, setting("queries", 4, 2**27), "q: too few rows", [3]),
    "too few query rows": Fault(PAGED, drop_query_row, "q: too few rows", [3]),
    "too few key rows": Fault(RAGGED, drop_key_row, "k: too few rows", [3]),
    "too few key rows, for no query": Fault(RAGGED.but(q_lengths=(1, 3, 1, 0)), drop_key_row, "k: too few rows", []),
    "too few fresh rows": Fault(FRESH, drop_fresh_row, "fresh_k: too few rows", [3]),
    "fresh offsets that decrease": Fault(FRESH, setting("fresh.indptr", 4, 0), "fresh.indptr", [3]),
    "first key beyond the keys": Fault(PAGED.but(first_keys=(0,) * 4), setting("first_keys", 0, 38), "first_keys", [0]),
    "end key beyond the keys": Fault(BOUNDED, setting("end_keys", 0, 38), "end_keys: .* request 0", [0]),
    "end key before the first": Fault(BOUNDED, setting("end_keys", 1, 8), "end_keys: .* request 1", [1]),
    "negative end key": Fault(BOUNDED.but(first_keys=None), setting("end_keys", 3, -1), "end_keys: .* request 3", [3]),
    "short mask": Fault(MASKED, drop_mask_byte, "mask: .* request 3", [3]),
    "negative mask offset": Fault(MASKED, setting("mask.offsets", 1, -1), "mask: .* request 1", [1]),
    "negative mask columns": Fault(MASKED, setting("mask.column_offsets", 2, -1), "mask: .* request 2", [2]),
}

both_ways = pytest.mark.parametrize("planned", [False, True], ids=["one call", "plan"])


def run_spoilt(problem: Problem, fault: Fault, planned: bool, **resources) -> Result:
    result = problem.new_result()
    fault.spoil(problem)
    rows = Result(*(part[: len(problem.q)] for part in result))
    if planned:
        problem.run(problem.plan(**resources), rows)
    else:
        problem.attention(rows)
    return result


@both_ways
@over(FAULTS, "fault")
def test_the_host_refuses_at_once(device, fault, planned):
    problem = Problem(fault.case.but(index_place="host"), device)
    with pytest.raises(ValueError, match=fault.message):
        run_spoilt(problem, fault, planned)


@both_ways
@over(FAULTS, "fault")
def test_the_gpu_spoils_only_the_rows_concerned(kernel, fault, planned):
    problem = Problem(fault.case, "cuda")
    result = run_spoilt(problem, fault, planned)
    with pytest.raises(ValueError, match=fault.message):
        rapt.check()
    problem.verify(result, faulty=fault.requests)
    assert is_poisoned(result.out[len(problem.q) :])


@over(FAULTS, "fault")
def test_a_fault_is_found_in_any_of_a_blocks_items(kernel, fault):
    """A block's first two come ready from the planner, which has not seen the run's tensors."""
    for max_sms in (1, 2, 3):
        problem = Problem(fault.case.but(kv_heads=1), "cuda")
        result = run_spoilt(problem, fault, True, max_sms=max_sms)
        with pytest.raises(ValueError, match=fault.message):
            rapt.check()
        problem.verify(result, faulty=fault.requests)


@pytest.mark.gpu
@both_ways
def test_a_deferred_fault_stops_no_call_and_names_its_request(planned, request):
    fault, sound = FAULTS["negative page id"], Problem(PAGED, "cuda")
    request.addfinalizer(lambda: rapt.defer_faults(False))
    rapt.defer_faults()
    run_spoilt(Problem(fault.case, "cuda"), fault, planned)
    torch.cuda.synchronize()
    result = sound.attention()
    taken = rapt.take_fault()
    assert ([taken.request], taken.row, taken.device) == (list(fault.requests), None, torch.device("cuda", 0))
    assert re.search(fault.message, taken.message)
    assert rapt.take_fault() is None
    sound.verify(result)


@pytest.mark.gpu
def test_a_fault_of_append_names_its_row():
    rows, cache = torch.zeros(2, 3, 1, 8, dtype=torch.bfloat16, device="cuda")
    rapt.append(rows, rows, cache, cache.clone(), torch.tensor([0, -1, 3], device="cuda"))
    torch.cuda.synchronize()
    assert rapt.take_fault()[2:] == (None, 2)


@pytest.mark.gpu
@both_ways
def test_the_next_call_reports_a_fault_once(planned):
    fault, sound = FAULTS["negative page id"], Problem(PAGED, "cuda")
    plan = sound.plan()
    call = (lambda: sound.run(plan)) if planned else sound.attention
    run_spoilt(Problem(fault.case, "cuda"), fault, planned)
    torch.cuda.synchronize()
    with pytest.raises(ValueError, match=fault.message):
        call()
    sound.verify(call())
