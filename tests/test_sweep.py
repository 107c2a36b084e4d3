"""Random problems, for the combinations that nobody thought of. A failure prints code that repeats it."""

import pytest
import torch

from sweep.corruptions import verify_refusal
from sweep.draws import Dice, draw_trial
from sweep.sparse import draw_sparse_trial

IMPORTS = (
    "import torch; from rapt import Rope; from cases import Case; "
    "from sweep.trial import Trial; from sweep.corruptions import verify_refusal"
)


@pytest.fixture(autouse=True)
def one_thread_beside_a_gpu(request, several_threads):
    """Workers that each took several cores for their references would slow each other down."""
    if request.node.get_closest_marker("gpu"):
        torch.set_num_threads(1)


def test_random_problem(device, problem_seed, runnable_kernels, record_property):
    trial = draw_trial(Dice(problem_seed), device, runnable_kernels)
    print(f"{IMPORTS}\n{trial}.verify({device!r})")
    for name, value in trial.verify(device)._asdict().items():
        record_property(name, value)


def test_random_lists(device, problem_seed, runnable_kernels):
    trial = draw_sparse_trial(Dice(f"sparse {problem_seed}"), runnable_kernels)
    print("import torch; from sparse_cases import SparseCase; from sweep.sparse import SparseTrial")
    print(f"{trial}.verify({device!r})")
    trial.verify(device)


def test_corrupted_call(device, problem_seed, runnable_kernels, record_property):
    dice = Dice(f"corrupted {problem_seed}")
    trial = draw_trial(dice, device, runnable_kernels)
    print(f"{IMPORTS}\nverify_refusal({trial}, {problem_seed}, {device!r})")
    record_property("refused_by", verify_refusal(trial, problem_seed, device))


def test_a_printed_trial_is_the_same_trial():
    names = {}
    exec(IMPORTS, names)
    for seed in range(100):
        trial = draw_trial(Dice(seed), "cuda", ["general"])
        assert eval(repr(trial), names) == trial
