"""`rapt tune`. Calls really run, but most tests say how long each choice takes, so that the winner is known."""

import itertools
import os
import re
from dataclasses import replace
from functools import partialmethod
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

import rapt
from rapt import _core
from rapt._cli import main
from rapt._cli.bench import native, timing, workload
from rapt._cli.bench.case import Case
from rapt._cli.bench.suites import SUITES
from rapt._cli.tune import duel, trial
from tables import entries_of, tuned_to

TABLE = Path("rapt-tuning.json")
LONG = Case("long [bold]", [(1, 6000)], 4, 1, page_size=16)
TINY_SUITES = {
    "decode": [LONG, replace(LONG, name="longer", requests=[(1, 7000)])],  # in one bucket
    "extend-v2": [Case("door", [(60, 2000)], 4, 1, 64, 64, page_size=1, fresh=True, door="v2", sinks=True)],
}


@pytest.fixture(autouse=True)
def tiny(monkeypatch, tmp_path, untuned):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(workload, "_MAX_LAYERS", 2)
    for device in SUITES:
        monkeypatch.setitem(SUITES, device, TINY_SUITES)


def choice_in(call, work):
    return tuned_to(_core.survey(lambda: call(work.layers[0])).launch)


@pytest.fixture
def script(monkeypatch):
    """Takes seconds(case's name, choice), which is asked for every sample."""

    def follow(seconds, spoil=lambda choice, out: out):
        def sampler(timer, call):
            return lambda: seconds(timer.work.case.name, choice_in(call, timer.work))

        def time(timer, call, _):
            sample, work = sampler(timer, call)(), timer.work
            return timing.typical([sample, sample]), spoil(choice_in(call, work), call(work.layers[0]))

        for timer in (timing.EagerTimer, timing.GraphTimer):
            monkeypatch.setattr(timer, "sampler", sampler)
            monkeypatch.setattr(timer, "time", time)

    return follow


def tune(*args, device="cpu"):
    return main(["tune", *args, "--device", device])


def never_is_fastest(_, choice):
    return 50e-6 if choice and re.fullmatch("(cpu|general), split never", choice) else 100e-6


def test_winners_are_shown_written_and_used(script, capsys, device):
    script(never_is_fastest)
    assert tune("decode", "extend-v2", device=device) == 0
    shown = capsys.readouterr().out
    assert re.search(r"decode long \[bold\] +100.0 +50.0 +2.00x +\w+, split never", shown)
    assert f"wrote 2 entries to {TABLE}" in shown
    method = "in a model" if device == "cuda" else "back to back"
    assert f"times {method}" in shown
    assert [[case["case"] for case in entry["measured"]] for entry in entries_of(TABLE)] == [
        [f"decode long [bold], {method}", f"decode longer, {method}"],
        [f"extend-v2 door, {method}"],
    ]
    rapt.load_tuning(TABLE)
    for case in itertools.chain(*TINY_SUITES.values()):
        work = workload.Workload(case, torch.device(device))
        assert choice_in(native.prepare(work), work).endswith("split never")


def test_real_sweep_times_every_candidate(capsys, device):
    assert tune("extend-v2", "--verbose", device=device) == 0
    shown = capsys.readouterr().out
    candidates = trial.survey(TINY_SUITES["extend-v2"][0], torch.device(device)).candidates
    assert len(candidates) > 2
    for name in ("default", *candidates):
        assert float(re.search(rf"^ *{name} +([\d.]+) ", shown, re.MULTILINE)[1]) > 0
    rapt.load_tuning(TABLE)


def test_second_sweep_adds_and_measures_against_the_default(script):
    script(never_is_fastest)
    tune("decode")
    rapt.load_tuning(TABLE)
    tune("extend-v2", "decode", "--filter", "r")
    assert [entry["measured"] for entry in entries_of(TABLE)] == [
        [{"case": f"{name}, back to back", "default_us": 100, "tuned_us": 50}]
        for name in ("decode longer", "extend-v2 door")
    ]


def test_an_earlier_winner_goes_when_the_default_wins(script):
    script(never_is_fastest)
    tune("decode", "extend-v2")
    script(lambda _, choice: 1 if choice is None else 2)
    tune("decode")
    assert [entry["measured"][0]["case"] for entry in entries_of(TABLE)] == ["extend-v2 door, back to back"]


@pytest.mark.parametrize("on_other, is_kept", [(1.0, True), (1.01, False), (2.0, False)])
def test_winner_makes_no_case_of_its_bucket_slower(on_other, is_kept, script):
    script(lambda name, choice: 1 if choice is None else on_other if name == "longer" else 0.2)
    assert tune("decode") == 0
    assert len(entries_of(TABLE)) == is_kept


def test_one_lucky_time_wins_nothing(script):
    luck = iter([0.1])
    script(lambda _, choice: 1 if choice is None else next(luck, 1))
    tune("extend-v2")
    assert entries_of(TABLE) == []


@pytest.mark.parametrize(
    "samples, is_won",
    [([0.9], True), ([0.99], False), ([0.7, 0.9, 1.1], False), ([0.4, 0.5, 0.6], True), ([0.9] * 6 + [9], True)],
)
def test_gain_must_exceed_the_noise(samples, is_won):
    assert duel.is_won([duel.fight(lambda: 1.0, itertools.cycle(samples).__next__)]) == is_won


@pytest.mark.parametrize("gain, is_won", [(0, False), (0.3, True)])
def test_rounds_at_zero_and_below_count_by_their_difference(gain, is_won):
    """In a model, a hitch in the graph without the call gives such samples."""
    samples = [1, 0, 1, 1, -2, 1, 1, 1, 0.5, 1]
    result = duel.fight(*(itertools.cycle([sample - own for sample in samples]).__next__ for own in (0, gain)))
    assert (result.default, result.tuned, result.noise) == pytest.approx((1, 1 - gain, 0.02))
    assert duel.is_won([result]) == is_won


@pytest.mark.parametrize("default, candidate", [([-1, 1], [1]), ([1], [-0.5]), ([-1], [-0.5])])
def test_a_duel_that_is_lost_in_the_noise_has_no_result(default, candidate):
    with pytest.raises(RuntimeError, match="lost in the noise"):
        duel.fight(itertools.cycle(default).__next__, itertools.cycle(candidate).__next__)


def test_a_default_that_is_often_held_up_makes_no_winner():
    assert not duel.is_won([duel.fight(itertools.cycle([1, 1, 9]).__next__, lambda: 0.9)])


def test_a_time_below_zero_wins_nothing(script, capsys):
    script(lambda _, choice: -1e-6 if choice else 1e-6)
    assert tune("extend-v2") == 1
    assert "cannot tune extend-v2 door: a time is lost in the noise" in capsys.readouterr().err
    assert entries_of(TABLE) == []


@pytest.mark.parametrize(
    "spoil, reason",
    [(lambda out: out * 1.1, "relative error"), (lambda out: out.index_fill(0, torch.tensor(1), torch.nan), "finite")],
)
def test_wrong_candidate_is_dropped(spoil, reason, script, capsys):
    script(never_is_fastest, lambda choice, out: spoil(out) if choice == "cpu, split never" else out)
    assert tune("extend-v2") == 1
    assert re.search(f"extend-v2 door: dropped cpu, split never: .*{reason}", capsys.readouterr().err)
    assert entries_of(TABLE) == []


def test_ctrl_c_keeps_what_was_won(script, capsys):
    def seconds(name, choice):
        if name == "door":
            raise KeyboardInterrupt
        return never_is_fastest(name, choice)

    script(seconds)
    assert tune("decode", "extend-v2") == 130
    assert "2.00x" in capsys.readouterr().out
    assert len(entries_of(TABLE)) == 1


@pytest.mark.parametrize(
    "flags, key",
    [
        ("--window 3000 --sinks --temperature-length 64", {"window": 4096, "sinks": True, "temperature": True}),
        ("--mask all --dtype fp16", {"mask": "all", "dtype": "float16", "fresh": False}),
        ("--fresh --mask fresh --kv-dtype e5m2", {"mask": "fresh", "fresh": True, "page_size": 1, "kv_dtype": "e5m2"}),
        ("--non-causal --page-size 0", {"causal": False, "page_size": 0}),
    ],
)
def test_flags_reach_the_key(flags, key, script):
    script(lambda _, choice: 0.5 if choice else 1)
    assert tune("--heads", "4/1", "--q-len", "3", "--kv-len", "4000", *flags.split()) == 0
    (entry,) = entries_of(TABLE)
    assert (key | {"group": 4, "queries": 4}).items() <= entry["key"].items()


def test_fresh_latents_hold_their_values_as_cached_ones_do(script, monkeypatch):
    """With V apart, a GPU would time another kernel than the one that the entry is for."""
    script(lambda *_: 1)
    run = Mock(wraps=rapt.Plan.run)
    monkeypatch.setattr(rapt.Plan, "run", partialmethod(run))
    assert tune("--heads", "4/1", "--dim", "576/512", "--fresh", "--q-len", "2", "--kv-len", "40") == 0
    options = run.call_args.kwargs
    assert options["fresh_v"].data_ptr() == options["fresh_k"].data_ptr()


def test_each_tunes_every_combination(script):
    script(lambda _, choice: 0.5 if choice else 1)
    tune("--heads", "4/1", "--batch", "1,3", "--kv-len", "2000,4000", "--each")
    sizes = [(entry["key"]["requests"], entry["key"]["keys"]) for entry in entries_of(TABLE)]
    assert sizes == [(1, 2048), (1, 4096), (4, 8192), (4, 16384)]


def test_shape_that_rapt_refuses_is_reported(capsys):
    assert tune("--kv-len", "8", "--dim", "1000") == 1
    assert re.match("cannot tune shape .*head_dim", capsys.readouterr().err)


@pytest.mark.parametrize(
    "args, message",
    [
        ("", "give either a shape, or suites"),
        ("decode --kv-len 8", "give either a shape, or suites"),
        ("decod", "no suite is named 'decod'"),
        ("decode --sinks", "a shape needs --kv-len"),
        ("--kv-len 8 --mask fresh", "--mask fresh needs --fresh"),
        ("--kv-len 8 --mask all --non-causal", "--non-causal goes with neither"),
        ("--kv-len 8 --fresh --page-size 16", "--fresh needs pages of one key"),
        ("decode --out absent/table.json", "cannot write absent/table.json: No such file"),
        ("decode --out pipe", "cannot write pipe: not a regular file"),
        ("decode --out notes.txt", "notes.txt: expected complete JSON"),
    ],
)
def test_mistakes_are_refused_before_the_sweep(args, message, monkeypatch, capsys):
    monkeypatch.delattr(trial, "survey")
    Path("notes.txt").write_text("precious")
    os.mkfifo("pipe")
    with pytest.raises(SystemExit, match="2"):
        tune(*args.split())
    assert capsys.readouterr().err.startswith(f"rapt tune: {message}")
    assert Path("notes.txt").read_text() == "precious"
    assert not TABLE.exists()


def test_batch_invariant_mode_is_refused(monkeypatch, capsys):
    monkeypatch.setenv("RAPT_BATCH_INVARIANT", "1")
    with pytest.raises(SystemExit, match="2"):
        tune("decode")
    assert "batch-invariant calls ignore tables" in capsys.readouterr().err
