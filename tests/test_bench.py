import csv
import os
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from matplotlib import rc_context
from matplotlib.figure import Figure

import rapt
from rapt._cli import main
from rapt._cli.bench import runs, workload
from rapt._cli.bench.case import Case, Picks
from rapt._cli.bench.peers import Peer, flash, flashinfer, installed_peers
from rapt._cli.bench.suites import SUITES
from rapt.compat import aiter, flash_attn, flash_mla
from rapt.compat import flashinfer as door

TINY_SUITES = {
    "decode": [
        Case("even", 3 * [(1, 40)], 4, 2, 64, 64, page_size=16),
        Case("fp8 [bold] $\\x$", [(1, 33), (1, 7)], 4, 2, 64, 64, page_size=16, fp8=torch.float8_e4m3fn),
    ],
    "prefill": [
        Case("ragged", 2 * [(30, 30)], 4, 2, 64, 64),
        Case("mixed", [(1, 20), (1, 20), (9, 31)], 4, 2, 64, 64, page_size=5),
        Case("full", [(12, 7)], 2, 2, 64, 64, causal=False),
    ],
    "extend": [Case("window", [(6, 30), (5, 5)], 4, 1, 24, 16, page_size=1, window=3, fresh=True)],
    "extend-v1": [Case("v1", [(6, 30), (5, 5)], 4, 1, 17, 17, page_size=1, fresh=True, door="v1")],
    "extend-v2": [Case("sinks", [(6, 30)], 4, 2, 24, 16, page_size=1, window=3, fresh=True, door="v2", sinks=True)],
    "mla": [Case("latent", 2 * [(2, 70)], 4, 1, 576, 512, page_size=64, latent=True, door="flash_mla")],
    "sparse": [
        Case("records", 2 * [(2, 70)], 4, 1, 576, 512, 64, causal=False, latent=True, picks=Picks(20, packed=True)),
        Case("rows", [(3, 70)], 4, 1, 576, 512, 64, causal=False, latent=True, picks=Picks(20)),
        Case("blocks", [(1, 70), (2, 40)], 4, 2, page_size=16, causal=False, picks=Picks(24, 8, per_kv_head=True)),
    ],
}


@pytest.fixture(autouse=True)
def tiny(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(workload, "_MAX_LAYERS", 2)
    for device in SUITES:
        monkeypatch.setitem(SUITES, device, TINY_SUITES)


def bench(*args, device="cpu"):
    status = main(["bench", *args, "--device", device, "--csv", "out.csv"])
    with open("out.csv") as file:
        return status, {row["case"]: row for row in csv.DictReader(file)}


def use_peer(monkeypatch, *settings):
    monkeypatch.setattr(runs, "installed_peers", lambda _: [Peer("other", "torch", list(settings))])


def zeros(_, work):
    return lambda layer: torch.zeros_like(layer.q)


def test_suites_are_timed_checked_written_and_drawn(capsys):
    status, rows = bench("--plot", "out.svg")
    assert status == 0
    assert list(rows) == [case.name for cases in TINY_SUITES.values() for case in cases]
    shown, drawn = capsys.readouterr(), Path("out.svg").read_text()
    assert "failed" not in shown.err
    for name, row in rows.items():
        assert name in shown.out
        assert name in drawn
        assert row["right"] == "1"
        assert float(row["rapt_us"]) > 0
        assert 0 < float(row["rapt_error"]) < 1e-2
        assert (row["torch_us"] == "") == (name in ("window", "sinks", "records", "rows", "blocks"))


@pytest.mark.parametrize("case", [*TINY_SUITES["decode"], *TINY_SUITES["prefill"]], ids=lambda case: case.name)
def test_every_way_to_call_torch_is_right(case):
    work = workload.Workload(case, torch.device("cpu"))
    (peer,) = installed_peers("cpu")
    calls = [call for setting in peer.settings if (call := peer.prepare(setting, work))]
    assert max(work.error(call(work.layers[0])) for call in calls) < 1e-2


def test_flashinfer_is_called_as_its_door_expects(monkeypatch):
    monkeypatch.setattr(flashinfer, "_workspace", lambda _: torch.empty(1 << 24, dtype=torch.uint8))
    settings = [flashinfer.decode, partial(flashinfer.prefill, backend="fa2"), flashinfer.batch_attention]
    works = [workload.Workload(case, torch.device("cpu")) for case in TINY_SUITES["decode"] + TINY_SUITES["prefill"]]
    for setting in settings:
        assert max(work.error(call(work.layers[0])) for work in works if (call := setting(door, work))) < 1e-2


def test_flash_attention_is_called_as_its_door_expects():
    works = [workload.Workload(case, torch.device("cpu")) for case in TINY_SUITES["prefill"] + TINY_SUITES["mla"]]
    settings = [flash.fa3_ragged, partial(flash.fa3_paged, splits=0)]
    for work in works:
        (call,) = filter(None, (setting(flash_attn, work) for setting in settings))
        assert work.error(call(work.layers[0])) < 1e-2


def test_both_builds_of_flash_attention_are_timed(monkeypatch, tmp_path):
    modules = ["flash_attn_interface", "fa3_fwd_interface"]
    for module in modules:
        Path(f"{module}.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert [peer.module for peer in installed_peers("cuda") if peer.name == "fa3"] == modules


@pytest.mark.parametrize("order", [1, -1])
def test_builds_that_share_a_name_count_by_the_best(monkeypatch, order):
    builds = [Peer("torch", "torch", [zeros]), *installed_peers("cpu")][::order]
    monkeypatch.setattr(runs, "installed_peers", lambda _: builds)
    assert float(bench("--filter", "even")[1]["even"]["torch_error"]) < 1e-2
    assert Path("out.csv").read_text().count("torch_us") == 1


def test_the_mla_suite_uses_the_door(monkeypatch):
    spy = Mock(wraps=flash_mla.flash_mla_with_kvcache)
    monkeypatch.setattr(flash_mla, "flash_mla_with_kvcache", spy)
    assert bench("mla")[0] == 0
    assert spy.called


def test_the_filter_selects_cases_within_the_named_suites():
    assert list(bench("prefill", "mla", "--filter", "ed")[1]) == ["ragged", "mixed"]


@pytest.mark.parametrize(
    "suite, call", [("extend-v1", "extend_attention_fwd"), ("extend-v2", "extend_attention_fwd_v2")]
)
def test_the_extend_suites_use_the_door_and_save_their_results_unasked(monkeypatch, suite, call):
    spy = Mock(wraps=getattr(aiter, call))
    monkeypatch.setattr(aiter, call, spy)
    assert main(["bench", suite, "--device", "cpu"]) == 0
    assert spy.called
    assert suite in Path(f"{suite}.csv").read_text()
    assert Path(f"{suite}.png").read_bytes().startswith(b"\x89PNG")


def test_flags_describe_one_shape():
    flags = "--batch 3 --q-len 2 --kv-len 10 --heads 6/2 --dim 32/16 --page-size 0 --dtype fp32 --non-causal"
    status, rows = bench(*flags.split())
    (row,) = rows.values()
    assert status == 0
    assert int(row["flops"]) == 3 * 2 * 10 * 6 * 2 * 48
    assert int(row["bytes"]) == 3 * (2 * 6 + 10 * 2) * 48 * 4


def test_lists_describe_a_mixed_shape():
    status, rows = bench("--batch", "3,1", "--q-len", "1,5", "--kv-len", "10", "--heads", "2", "--dim", "32")
    assert status == 0
    assert int(rows["bf16 3x10 q1 + 1x10 q5 h2/2 d32"]["flops"]) == (3 * 10 + 6 + 7 + 8 + 9 + 10) * 2 * 2 * 64


@pytest.mark.parametrize("factor", [1.05, torch.nan])
def test_one_wrong_row_is_marked_and_fails_the_run(monkeypatch, capsys, factor):
    run = rapt.Plan.run

    def spoil_last_row(*args):
        out = run(*args)
        out[-1, -1] *= factor
        return out

    monkeypatch.setattr(rapt.Plan, "run", spoil_last_row)
    status, rows = bench("--filter", "ragged")
    assert (status, rows["ragged"]["right"]) == (1, "0")
    assert "WRONG" in capsys.readouterr().out


def test_a_shape_that_rapt_refuses_fails_the_run(capsys):
    assert bench("--kv-len", "4", "--dim", "1000", "--plot", "out.png")[0] == 1
    shown = capsys.readouterr()
    assert "FAILED" in shown.out
    assert "rapt failed on" in shown.err


def test_a_failing_peer_says_why_once(monkeypatch, capsys):
    def fail(*_):
        raise RuntimeError("no kernel [for] this\nand a long log")

    use_peer(monkeypatch, fail)
    status, rows = bench("prefill")
    assert status == 0
    assert [row["other_us"] for row in rows.values()] == ["", "", ""]
    assert capsys.readouterr().err == "other failed on ragged: RuntimeError: no kernel [for] this\n"


def test_a_wrong_peer_is_marked_and_does_not_fail_the_run(monkeypatch, capsys):
    use_peer(monkeypatch, zeros)
    status, rows = bench("--filter", "even")
    assert (status, float(rows["even"]["other_error"])) == (0, 1)
    assert "* That peer's error" in capsys.readouterr().out


def test_a_peers_right_setting_counts_before_a_faster_wrong_one(monkeypatch):
    use_peer(monkeypatch, zeros, *installed_peers("cpu")[0].settings)
    assert float(bench("--filter", "even")[1]["even"]["other_error"]) < 1e-2


def test_an_interrupted_run_keeps_its_rows(monkeypatch, capsys):
    def interrupt(_, work):
        if work.case.name == "full":
            raise KeyboardInterrupt

    use_peer(monkeypatch, interrupt)
    status, rows = bench("prefill", "--plot", "out.png")
    assert (status, list(rows)) == (130, ["ragged", "mixed"])
    assert "mixed" in capsys.readouterr().out
    assert Path("out.png").read_bytes().startswith(b"\x89PNG")


EARLIER = {"out.csv": "earlier rows", "out.svg": "earlier plot"}


@pytest.fixture
def earlier():
    for name, text in EARLIER.items():
        Path(name).write_text(text)
    return ["--device", "cpu", "--csv", "out.csv", "--plot", "out.svg"]


def files():
    return {path.name: path.read_text() for path in Path().iterdir()}


def cases_in(text):
    return [row["case"] for row in csv.DictReader(text.splitlines(keepends=True))]


def at_case(name, action):
    """A peer's setting."""
    return lambda _, work: action() if work.case.name == name else None


def test_a_complete_run_replaces_the_earlier_files_at_its_end(monkeypatch, earlier):
    meanwhile = {}
    use_peer(monkeypatch, at_case("full", lambda: meanwhile.update(files())))
    assert main(["bench", "prefill", *earlier]) == 0
    assert cases_in(meanwhile.pop("out.partial.csv")) == ["ragged", "mixed"]  # which a kill would have left
    assert meanwhile == EARLIER
    assert set(files()) == set(EARLIER)
    assert cases_in(files()["out.csv"]) == ["ragged", "mixed", "full"]
    assert "ragged" in files()["out.svg"]


def test_interrupted_runs_keep_their_rows_beside_the_earlier_files(monkeypatch, capsys, earlier):
    for case in ("full", "mixed"):
        use_peer(monkeypatch, at_case(case, Mock(side_effect=KeyboardInterrupt)))
        assert main(["bench", "prefill", *earlier]) == 130
    assert EARLIER.items() <= files().items()
    assert cases_in(files()["out.partial.csv"]) == ["ragged", "mixed"]
    assert cases_in(files()["out.partial-2.csv"]) == ["ragged"]
    assert "mixed" in files()["out.partial.svg"]
    assert "kept out.csv and wrote out.partial-2.csv" in capsys.readouterr().err


def test_a_run_that_is_interrupted_at_once_leaves_the_files_that_it_writes_unasked(monkeypatch):
    Path("extend-v1.csv").write_text("earlier rows")
    use_peer(monkeypatch, Mock(side_effect=KeyboardInterrupt))
    assert main(["bench", "extend-v1", "--device", "cpu"]) == 130
    assert files() == {"extend-v1.csv": "earlier rows"}


def test_a_run_with_a_case_that_failed_leaves_the_earlier_files(earlier):
    assert main(["bench", "--kv-len", "4", "--dim", "1000", *earlier]) == 1
    assert EARLIER.items() <= files().items()
    assert cases_in(files()["out.partial.csv"]) == ["bf16 1x4 q1 h32/8 d1000"]


def test_a_plot_that_fails_halfway_leaves_the_earlier_one(monkeypatch, earlier):
    def fill_the_disk(_, path, **options):
        Path(path).write_text("half")
        raise OSError("No space left on device")

    monkeypatch.setattr(Figure, "savefig", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        main(["bench", "mla", *earlier])
    assert set(files()) == set(EARLIER)
    assert files()["out.svg"] == EARLIER["out.svg"]
    assert cases_in(files()["out.csv"]) == ["latent"]


def test_rows_are_appended_to_a_descriptor():
    """As /dev/stdout is after `>> log`."""
    Path("log").write_text("earlier\n")
    with open("log") as log:
        assert main(["bench", "mla", "--device", "cpu", "--csv", f"/dev/fd/{log.fileno()}"]) == 0
        assert log.readline() == "earlier\n"
        assert cases_in(log.read()) == ["latent"]


def test_a_refused_command_makes_no_file():
    Path("link.csv").symlink_to("target.csv")
    with pytest.raises(SystemExit, match=r"^2$"):
        main(["bench", "--csv", "link.csv", "--plot", "absent/out.png"])
    assert os.listdir() == ["link.csv"]


def test_a_devices_name_stays_text(monkeypatch, capsys):
    name = 'GPU, "[red]" :zap: $x_$ 5% \N{MICRO SIGN}'
    monkeypatch.setattr(runs, "_describe", lambda _: name)
    with rc_context({"text.usetex": True}):  # as a user's matplotlibrc may say
        _, rows = bench("mla", "--plot", "out.svg")
    assert rows["latent"]["device"] == name
    assert name in " ".join(capsys.readouterr().out.split())
    assert name in Path("out.svg").read_text()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("decod", "no suite is named 'decod'"),
        ("--filter absent", "no case has 'absent'"),
        ("--csv absent/out.csv", "cannot write absent/out.csv"),
        ("--plot absent/out.png", "cannot write absent/out.png"),
        ("--plot out.txt", "does not end in one of .png"),
        ("--batch 2", "needs --kv-len"),
        ("--kv-len 0", "--kv-len: expected a whole number of at least 1"),
        ("--kv-len 8 --heads 8/", "--heads: expected a whole number"),
        ("--kv-len 8 --heads 7/2", "7 query heads"),
        ("--kv-len 8 --q-len 9", "--q-len 9 exceeds --kv-len 8"),
        ("--kv-len 8,20 --q-len 9", "--q-len 9 exceeds --kv-len 8"),
        ("--kv-len 8,", "--kv-len: expected a whole number"),
        ("--kv-len 8,9,10 --batch 1,2", "must each have 1 value or 3"),
        ("--csv out.png --plot ./out.png", "is the other output too"),
        ("decode --kv-len 8", "either a shape, or suites"),
        ("host decode", "host takes no other suite"),
        ("host --back-to-back", "host takes no other suite"),
        ("host --device cpu", "needs a GPU"),
    ],
)
def test_bad_flags_get_one_line_before_anything_runs(monkeypatch, capsys, args, message):
    monkeypatch.delattr(runs, "time_cases")
    with pytest.raises(SystemExit, match=r"^2$"):
        main(["bench", *args.split()])
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("rapt bench: ")
    assert message in line


def test_the_host_benchmarks_calls_are_valid():
    calls = dict(runs.host.named_calls(torch.device("cpu")))
    results = {name: call() for name, call in calls.items()}
    torch.testing.assert_close(results["Plan.run, out="], results["flashinfer decode run, out="])


@pytest.mark.gpu
@pytest.mark.parametrize("flags, method", [([], "in a model"), (["--back-to-back"], "back to back")])
def test_suites_run_in_cuda_graphs(monkeypatch, flags, method):
    cudnn = [peer for peer in installed_peers("cuda") if peer.name == "cudnn"]  # others may compile for minutes
    monkeypatch.setattr(runs, "installed_peers", lambda _: cudnn)
    status, rows = bench(*flags, device="cuda")
    assert status == 0
    assert {row["timing"] for row in rows.values()} == {method}
    assert all(0.5 < float(row["rapt_us"]) < 1e4 for row in rows.values())
    assert float(rows["ragged"]["cudnn_error"]) < 1e-2


@pytest.mark.gpu
def test_host_times_are_shown_beside_the_yardstick(monkeypatch, capsys):
    monkeypatch.setattr(runs.host, "_ROUNDS", 3)
    assert main(["bench", "host"]) == 0
    ratios = [line for line in capsys.readouterr().out.splitlines() if line.rstrip().endswith("x")]
    assert len(ratios) == 13
    assert "Tensor.add_" in ratios[0]
