"""How `rapt bench` and `rapt tune` time a GPU call. Without a GPU, graphs run eagerly and by a scripted clock."""

import csv
import itertools
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import rapt
from rapt._cli import main
from rapt._cli.bench import model, native, runs, timing, workload
from rapt._cli.bench.case import Case
from rapt._cli.bench.peers import Peer
from rapt._cli.bench.suites import SUITES
from tables import entries_of

CPU, GPU = torch.device("cpu"), torch.device("cuda")
CASE = Case("tiny", [(1, 40)], 4, 2, 64, 64, page_size=16)
PRODUCT, CALL = 30e-6, 7e-6


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """Commands on the CPU are timed in a model. A replay takes what its steps add to `now`, and the next hitch."""
    gpu = SimpleNamespace(now=0.0, hitches=itertools.repeat(0), steps=[], captures=0, flags=[])

    class Graph:
        def __init__(self, call, layers):
            gpu.captures += 1
            self.run = lambda: [call(layer) for layer in reversed(layers)][-1]
            self.out = self.run().clone()

        def replay(self):
            start = gpu.now
            self.out.copy_(self.run())
            return gpu.now - start + next(gpu.hitches)

    def linear(_, weights):
        gpu.now += PRODUCT
        gpu.steps.append(weights)

    def choose_method(device, is_back_to_back):
        gpu.flags.append(is_back_to_back)
        return timing.Method(device, model.Model(device, 0))

    def run(*args, real=rapt.Plan.run, **options):
        gpu.now += CALL
        return real(*args, **options)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(SUITES, "cpu", {"decode": [CASE]})
    monkeypatch.setattr(runs, "installed_peers", lambda _: [])
    monkeypatch.setattr(model, "_HIDDEN", 8)
    monkeypatch.setattr(model, "linear", linear)
    monkeypatch.setattr(timing, "Graph", Graph)
    monkeypatch.setattr(timing, "choose_method", choose_method)
    monkeypatch.setattr(rapt.Plan, "run", run)
    return gpu


def add_peer(monkeypatch, gpu, *extra_seconds):
    """With a setting for each, which takes that much longer than Rapt."""

    def setting(extra):
        def prepare(_, work):
            attend = native.prepare(work)

            def call(layer):
                gpu.now += extra
                return attend(layer)

            return call

        return prepare

    monkeypatch.setattr(runs, "installed_peers", lambda _: [Peer("other", "torch", [*map(setting, extra_seconds)])])


def bench():
    assert main(["bench", "--device", "cpu", "--csv", "out.csv", "--plot", "out.svg"]) == 0
    with open("out.csv") as file:
        (row,) = csv.DictReader(file)
    return row


def test_a_layer_is_a_product_a_write_of_q_the_call_and_a_product(gpu):
    layer = workload.Workload(CASE, CPU, most_layers=1).layers[0]
    q, version = layer.q.clone(), layer.q._version

    def attend(layer):
        gpu.steps.append(layer.q._version - version)
        return layer.v

    assert model.Model(CPU, 0).around(attend)(layer) is layer.v
    before, writes, after = gpu.steps
    assert writes == 1
    assert before.data_ptr() != after.data_ptr()
    assert torch.equal(layer.q, q)


@pytest.mark.parametrize("l2_mebibytes", [4, 40, 50, 60, 96, 126])
def test_the_weights_outweigh_l2(monkeypatch, l2_mebibytes):
    sizes, meta = [], torch.device("meta")
    monkeypatch.setattr(model, "linear", lambda _, weights: sizes.append(weights.nbytes / 2**20))
    model.Model(meta, l2_mebibytes << 20).around(lambda _: None)(SimpleNamespace(q=torch.ones(1)))
    assert 2.75 * l2_mebibytes < sum(sizes) <= max(3.25 * l2_mebibytes, 64)


def test_every_output_holds_what_a_call_adds_and_says_so(gpu, monkeypatch, capsys):
    add_peer(monkeypatch, gpu, 2 * CALL, CALL)
    row = bench()
    assert (row["rapt_us"], row["other_us"], row["timing"], row["right"]) == ("7.00", "14.00", "in a model", "1")
    shown = " ".join(capsys.readouterr().out.split())  # the title wraps, by the length of the processor's name
    assert "in a model" in shown
    assert "geometric mean 2.00x" in shown
    assert "in a model" in Path("out.svg").read_text()
    assert gpu.captures == 1 + 3  # the graph without a call serves all three


def test_back_to_back_has_no_products(gpu):
    work = workload.Workload(CASE, CPU, most_layers=2)
    seconds, out = timing.GraphTimer(work, 4).time(native.prepare(work))
    assert seconds == pytest.approx(CALL)
    assert work.error(out) < 1e-2
    assert not gpu.steps


def test_drift_and_a_few_hitches_change_nothing(gpu):
    drift = (1e-4 * (replay // 2) for replay in itertools.count())
    gpu.hitches = map(sum, zip(drift, itertools.cycle([0, 0, 1e-3, 0, 0, 0, 0, 1e-3, 0, 0]), strict=False))
    assert bench()["rapt_us"] == "7.00"


def test_a_time_that_is_lost_in_the_noise_is_not_given(gpu, monkeypatch, capsys):
    """The median is positive, but a third of the samples are not."""
    add_peer(monkeypatch, gpu, 1e-4)
    gpu.hitches = itertools.cycle([0, 0, 0, 0, 0, 1e-3])
    row = bench()
    assert (row["rapt_us"], row["right"]) == ("", "1")
    assert float(row["rapt_error"]) < 1e-2
    shown = capsys.readouterr().out
    assert "? A time is lost in the noise" in shown
    assert "geometric mean" not in shown


def test_a_peers_slower_setting_does_not_stand_in_for_one_without_a_time(gpu, monkeypatch, capsys):
    add_peer(monkeypatch, gpu, CALL, -2 * CALL)
    row = bench()
    assert (row["rapt_us"], row["other_us"]) == ("7.00", "")
    assert "geometric mean" not in capsys.readouterr().out


def test_the_tuner_compares_what_calls_add(gpu, monkeypatch, untuned):
    """A tenth of the call is only a hundredth of the layer."""

    def apply_choice(bucket, choice, real=rapt._core.apply_choice):
        gpu.saving = CALL / 10 if choice else 0
        real(bucket, choice)

    def run(*args, timed=rapt.Plan.run):
        gpu.now -= gpu.saving
        return timed(*args)

    gpu.saving = 0
    monkeypatch.setattr(rapt._core, "apply_choice", apply_choice)
    monkeypatch.setattr(rapt.Plan, "run", run)
    monkeypatch.setattr(timing, "_LAYERS_OF_SHORT_CALLS", 2)
    assert main(["tune", "--kv-len", "4000", "--heads", "4/1", "--dim", "16", "--device", "cpu"]) == 0
    ((measured,),) = (entry["measured"] for entry in entries_of(Path("rapt-tuning.json")))
    assert measured["case"].endswith(", in a model")
    assert (measured["default_us"], measured["tuned_us"]) == pytest.approx((7, 6.3))


@pytest.mark.parametrize("command", ["bench", "tune"])
def test_both_commands_take_the_flag(gpu, untuned, command):
    for flags in ([], ["--back-to-back"]):
        assert main([command, "decode", "--device", "cpu", *flags]) == 0
    assert gpu.flags == [False, True]


def test_the_cpu_has_no_model():
    assert timing.choose_method(CPU, is_back_to_back=False).name == "back to back"


@pytest.mark.gpu
@pytest.mark.skipif(torch.__version__ < "2.5", reason="torch does not tell the size")
def test_the_size_of_l2_is_the_cards():
    assert model.l2_bytes() == torch.cuda.get_device_properties(GPU).L2_cache_size


@pytest.mark.gpu
@pytest.mark.parametrize("is_back_to_back", [False, True])
def test_a_call_that_sleeps_is_timed_as_its_sleep(is_back_to_back):
    """The sleep is about as long as an H100's two products, so counting either of them would show."""
    cycles, stretch = 100_000, 200

    def sleep(layer):
        torch.cuda._sleep(cycles)
        return layer.q

    def seconds_per_sleep():
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(cycles * stretch)  # the host queues the rest meanwhile
        start.record()
        torch.cuda._sleep(cycles * stretch)
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / stretch

    timer = timing.choose_method(GPU, is_back_to_back).timer(CASE)
    expected = min(seconds_per_sleep() for _ in range(5))
    seconds, _ = timer.time(sleep)
    assert seconds == pytest.approx(expected, rel=0.1)


@pytest.mark.gpu
def test_a_call_that_launches_nothing_costs_a_model_nothing():
    sample = timing.choose_method(GPU, is_back_to_back=False).timer(CASE).sampler(lambda layer: layer.q)
    assert abs(sorted(sample() for _ in range(15))[7]) < 1e-6


@pytest.mark.gpu
def test_the_checked_output_is_a_replays():
    """This call writes its output only when it is not being captured."""
    timer = timing.choose_method(GPU, is_back_to_back=False).timer(CASE)
    attend, out = native.prepare(timer.work), torch.empty_like(timer.work.layers[0].q)
    assert timer.work.error(timer.time(attend)[1]) < 1e-2
    _, stale = timer.time(lambda layer: out if torch.cuda.is_current_stream_capturing() else out.copy_(attend(layer)))
    assert stale.isnan().all()
