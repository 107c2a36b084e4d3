"""`rapt trace`."""

from pathlib import Path

import pytest
from matplotlib.figure import Figure
from matplotlib.image import imread

from rapt._cli import main
from rapt._cli.bench import workload
from rapt._cli.bench.case import Case
from rapt._cli.bench.suites import SUITES
from rapt._cli.trace import command, plot
from rapt._cli.trace.timeline import Timeline
from rapt._trace import BEGIN, END, Record, Recording
from traces import counted, planned_items, read_slices

ODD_NAME = "chunk $\\x$ <b>"
TINY_SUITES = {
    "mixed": [
        Case("chunk", [(1, 20), (30, 31)], 4, 2, 64, 64, page_size=5),
        Case(ODD_NAME, [(1, 20)], 4, 2, 64, 64),
    ],
    "extend": [Case("window", [(16, 30), (5, 5)], 4, 1, 24, 16, page_size=1, window=3, fresh=True)],
    "extend-v2": [Case("sinks", [(6, 30)], 4, 2, 24, 16, page_size=1, fresh=True, door="v2", sinks=True)],
    "mla": [Case("latent", 2 * [(2, 70)], 4, 1, 576, 512, page_size=64, latent=True)],
}
MIXED_SHAPE = "--batch 6,1 --q-len 1,40 --kv-len 100,4000 --heads 4/1 --dim 64"


@pytest.fixture(autouse=True)
def tiny(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(workload, "_MAX_LAYERS", 2)
    monkeypatch.setitem(SUITES, "cpu", TINY_SUITES)


@pytest.fixture
def trace(capsys):
    def output_and_slices(*args, device="cpu", path="rapt.perfetto-trace"):
        assert main(["trace", *args, "--device", device]) == 0
        shown, slices = capsys.readouterr().out, read_slices(Path(path))
        assert counted(slices) == planned_items(shown)
        return shown, slices

    return output_and_slices


def test_a_mixed_shape_is_traced_summed_up_and_drawn(trace, device):
    shown, slices = trace(*MIXED_SHAPE.split(), device=device)
    assert set(counted(slices)) == {"prefill", "decode", "reduction"}
    microseconds = (max(piece.end for piece in slices) - min(piece.begin for piece in slices)) / 1e3
    assert f"\n{microseconds:.1f} us on " in shown
    rows = imread("rapt-timeline.png")[plot._TOP :, :, :3]  # below the legend
    colors = {"#{:02x}{:02x}{:02x}".format(*pixel) for pixel in (255 * rows).round().astype(int).reshape(-1, 3)[::7]}
    assert colors.intersection(plot._SHADES[0])
    assert colors.intersection(plot._SHADES[1])


def test_max_sms_and_a_buffer_that_must_grow(trace, monkeypatch, device):
    monkeypatch.setattr(command, "_FIRST_WORDS", 1)
    shown, slices = trace(*MIXED_SHAPE.split(), "--max-sms", "1", device=device)
    assert {piece.block for piece in slices} == {0}
    assert f" us on 1 {'thread' if device == 'cpu' else 'SM'}," in shown


@pytest.mark.parametrize(
    "args, name", [("mixed --filter chunk", "chunk"), ("extend", "window"), ("extend-v2", "sinks"), ("mla", "latent")]
)
def test_a_suites_case(trace, args, name):
    assert trace(*args.split())[0].startswith(f"{name} on the CPU\n")


def test_the_files_are_named_by_flags_and_a_name_stays_text(trace):
    trace("mixed", "--filter", "<b>", "--out", "a.pb", "--plot", "a.svg", path="a.pb")
    assert sorted(path.name for path in Path().iterdir()) == ["a.pb", "a.svg"]
    assert "chunk $\\x$ &lt;b&gt; on the CPU" in Path("a.svg").read_text()


@pytest.mark.parametrize("failure", [OSError, KeyboardInterrupt])
def test_earlier_files_stay_unless_both_new_ones_are_whole(monkeypatch, failure):
    def stop_halfway(_, path, **options):
        Path(path).write_text("half")
        raise failure

    earlier = {"rapt.perfetto-trace": b"earlier trace", "rapt-timeline.png": b"earlier plot"}
    for name, contents in earlier.items():
        Path(name).write_bytes(contents)
    monkeypatch.setattr(Figure, "savefig", stop_halfway)
    with pytest.raises(failure):
        main(["trace", "mla", "--device", "cpu"])
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == earlier


def test_busy_share_and_idle_tail():
    """Two blocks overlap on SM 5, and the fourth SM has no events."""
    spans = [(5, 0, 0, 4), (5, 1, 2, 3), (2, 2, 1, 2), (0, 3, 0, 10), (5, 1, 3, 6), (2, 2, 7, 8)]
    records = [
        Record(9000 + 1000 * time, kind, 0, sm, block)
        for sm, block, *times in spans
        for kind, time in zip((BEGIN, END), times, strict=True)
    ]
    timeline = Timeline(Recording(8, 1, False, records), "SM", 4)
    assert timeline.summary() == "10.0 us on 4 SMs, busy share 45.0%, idle tail 4.0 us"


def test_rows_are_ordered_by_kind_and_then_by_block():
    """Block n ends after n + 1 microseconds, and the two kinds take turns."""
    records = [
        Record(time, kind, (block + 1) % 2, 9 - block, block)
        for block in range(4)
        for kind, time in ((BEGIN, 0), (END, 1000 * (block + 1)))
    ]
    assert [spans[0].end for spans in Timeline(Recording(4, 1, False, records), "SM", 4).rows] == [2, 4, 1, 3]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("", "either a shape, or a suite"),
        ("--filter chunk", "either a shape, or a suite"),
        ("mla --kv-len 8", "either a shape, or a suite"),
        ("--filter chunk --kv-len 8", "either a shape, or a suite"),
        ("mixd", "invalid choice: 'mixd'"),
        ("mixed", "one of these 2 cases: 'chunk', "),
        ("mixed --filter absent", "no case has 'absent' in its name; there are 'chunk', "),
        ("mla --max-sms 0", "--max-sms: expected a whole number of at least 1"),
        ("mla --max-sms 9999999999", "max_sms"),
        ("mla --out absent/trace", "cannot write absent/trace"),
        ("mla --plot absent/a.png", "cannot write absent/a.png"),
        ("mla --plot a.txt", "does not end in one of .png"),
        ("mla --out a.png --plot a.png", "is the other output too"),
        ("--kv-len 4 --dim 1000", "head_dim"),
    ],
)
def test_bad_flags_get_one_line_and_leave_no_files(capsys, args, message):
    with pytest.raises(SystemExit, match=r"^2$"):
        main(["trace", *args.split(), "--device", "cpu"])
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("rapt trace: ")
    assert message in line
    assert not list(Path().iterdir())
