"""Reading tuning tables, and adding to them."""

import json
import re
import signal
from pathlib import Path

import pytest
import torch

import rapt
from cases import E4M3, Case, Problem, over
from manual import PAGES
from rapt import _core
from tables import LONG, NEVER, entries_of, entry_for, start_python, survey, tuned_to, write_table

pytestmark = pytest.mark.usefixtures("untuned")

# Every release must read this file as it is.
VERSION_1 = Path(__file__).with_name("tuning_v1.json")
EXTEND = Case((70, 9), (2100, 0), (70, 9), dim=192, v_dim=128, page_size=1, kv_dtype=E4M3, dtype=torch.float16)
EXTEND = EXTEND.but(mask="bits", mask_fresh_only=True, window_left=100, sinks=torch.float32, temperature_length=64)


@pytest.fixture(scope="module")
def problem():
    return Problem(LONG, "cpu")


@pytest.fixture
def table(problem, tmp_path):
    """Its second entry is the problem's."""
    return write_table(tmp_path / "table.json", entry_for(Problem(Case(), "cpu"), NEVER), entry_for(problem, NEVER))


def add(path, problem, name="case"):
    found = survey(problem)
    _core.add_to_table(path, found.bucket, found.candidates[0], [(name, 2.004, 1.0)])
    return str(found.candidates[0])


def choice_of(problem, **changes):
    return tuned_to(survey(problem, **changes).launch)


def test_version_1_is_read_and_rewritten_whole(problem, tmp_path):
    with pytest.warns(RuntimeWarning, match="are not applied") as warned:
        rapt.load_tuning(VERSION_1)
    assert "does not know" not in str(warned[0].message)
    assert choice_of(problem, max_sms=1) == "cpu, split never"
    assert choice_of(Problem(EXTEND, "cpu"), max_sms=1) == "cpu, 48 rows, split less"
    copy = tmp_path / "copy.json"
    copy.write_bytes(VERSION_1.read_bytes())
    add(copy, Problem(Case(key_lengths=(9000, 1, 1, 1)), "cpu"))
    assert entries_of(copy)[:-1] == entries_of(VERSION_1)


def test_the_manuals_table_can_be_read(tmp_path):
    path = tmp_path / "table.json"
    path.write_text(re.search(r"```json\n(.*?)```", PAGES["tuning.md"].read_text(encoding="utf-8"), re.DOTALL)[1])
    _core.prepare_table(path)
    assert len(entries_of(path)) == 1


@pytest.mark.gpu
def test_version_1_applies_on_an_h100(hopper):
    if torch.cuda.get_device_name() != "NVIDIA H100 80GB HBM3":
        pytest.skip("the table is for another GPU")
    with pytest.warns(RuntimeWarning, match="are not applied"):
        rapt.load_tuning(VERSION_1)
    assert choice_of(Problem(LONG, "cuda")) == "decode, split more"  # stored as decode-wide, with 8 stages
    assert choice_of(Problem(EXTEND, "cuda")) == "prefill, split no-queue"


@over(
    {
        "CRLF": lambda text: text.replace("\n", "\r\n"),
        "byte order mark": lambda text: "\ufeff" + text,
        "blank lines": lambda text: "\n" + text.replace("\n", "\n\n") + "\n\n",
        "capital words": lambda text: re.sub(r': ".*"', lambda value: value[0].upper(), text),
        "notes": lambda text: text.replace('"device"', '"note": "für später", "device"'),
    },
    "edit",
)
def test_edited_table_means_the_same(edit, table, problem):
    table.write_bytes(edit(table.read_text()).encode())
    rapt.load_tuning(table)
    assert choice_of(problem) == "cpu, split never"
    add(table, problem)
    assert len(entries_of(table)) == 2


def in_last(old, new):
    return lambda text: new.join(text.rsplit(old, 1))


MALFORMED = {
    "cut off": (lambda text: text[:-60], "entry 2: expected complete JSON in UTF-8: parse error at line"),
    "cut after an entry": (lambda text: text[:-4], "after entry 2: expected complete JSON"),
    "later version": (in_last('"format_version": 1', '"format_version": 2'), "format_version: expected 1, .* got 2"),
    "no version": (in_last('"format_version": 1,', ""), 'the field "format_version" is missing'),
    "not a table": (lambda _: "[1]", "expected an object, got array"),
    "missing field": (in_last('"sinks"', '"Sinks"'), 'entry 2: key: the field "sinks" is missing'),
    "unknown field": (in_last('"sinks"', '"rope": true, "sinks"'), 'entry 2: key: unknown field "rope"'),
    "repeated field": (in_last('"sinks"', '"group": 8, "sinks"'), 'entry 2: the field "group" comes twice'),
    "unknown type": (in_last('"bfloat16"', '"bf16"'), 'entry 2: key: kv_dtype: expected one of .*, got "bf16"'),
    "text for a number": (in_last('"group": 4', '"group": "4"'), 'entry 2: key: group: expected a whole .*, got "4"'),
    "negative": (in_last('"split"', '"stages": -8, "split"'), "entry 2: choice: stages: expected a whole .*, got -8"),
    "too large": (in_last('"group": 4', '"group": 4294967300'), "entry 2: key: group: .*, got 4294967300"),
    "no bucket": (in_last('"keys": 8192', '"keys": 6000'), "entry 2: key: keys: expected a power of two, got 6000"),
    "repeated entry": (
        lambda text: json.dumps({"format_version": 1, "entries": json.loads(text)["entries"] * 2}),
        "entry 3: has the same device and key as entry 1",
    ),
}


@over(MALFORMED, "spoil, message")
def test_malformed_table_is_refused_and_nothing_changes(spoil, message, table, problem):
    rapt.load_tuning(table)
    spoilt = spoil(table.read_text())
    table.write_text(spoilt)
    for use in (rapt.load_tuning, _core.prepare_table, lambda path: add(path, problem)):
        with pytest.raises(ValueError, match=f"^{re.escape(str(table))}: {message}"):
            use(table)
    assert choice_of(problem) == "cpu, split never"
    assert table.read_text() == spoilt


def test_table_cut_anywhere_is_refused(table):
    whole = table.read_bytes()
    for size in range(len(whole)):
        table.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="expected complete JSON"):
            rapt.load_tuning(table)


def test_other_encoding_is_named(table):
    table.write_bytes(table.read_text().encode("utf-16"))
    with pytest.raises(ValueError, match="JSON in UTF-8: parse error at line 1"):
        rapt.load_tuning(table)


def test_other_devices_table_is_not_applied(problem, tmp_path):
    path = write_table(tmp_path / "table.json", entry_for(problem, NEVER) | {"device": "NVIDIA Z9"})
    with pytest.warns(RuntimeWarning, match="the entries for 'NVIDIA Z9' are not applied: Rapt runs on 'CPU with"):
        rapt.load_tuning(path)
    assert choice_of(problem) is None


@pytest.mark.parametrize("later", [{"kernel": "cpu-amx"}, {"split": "sideways"}, {"prefetch": 4}], ids=str)
def test_later_releases_choice_is_left_out_and_kept(later, problem, tmp_path):
    entry = entry_for(problem, NEVER | later)
    path = write_table(tmp_path / "table.json", entry)
    other = Problem(LONG.but(group=2), "cpu")
    added = add(path, other)
    with pytest.warns(RuntimeWarning, match="does not know the choice of entry 1$"):
        rapt.load_tuning(path)
    assert (choice_of(problem), choice_of(other)) == (None, added)
    assert entries_of(path)[0] == entry


def test_winner_replaces_only_its_own_choice(problem, tmp_path):
    own = entry_for(problem, {"kernel": "cpu", "tile_rows": 7}) | {"note": "mine"}
    foreign = own | {"device": "NVIDIA Z9"}
    path, link = write_table(tmp_path / "table.json", foreign, own), tmp_path / "link.json"
    path.chmod(0o640)
    link.symlink_to(path)
    name = '=1+1 "quoted" \\ [bold] größe\n'
    add(link, problem, name)
    measured = [{"case": name, "default_us": 2.0, "tuned_us": 1.0}]
    assert entries_of(path) == [foreign, own | {"choice": NEVER, "measured": measured}]
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o640


ADD_ENTRIES = """
import sys
from rapt import _core
from tables import *
surveys = [survey(Problem(LONG.but(dim=int(dim)), "cpu")) for dim in sys.argv[2:]]
print("ready", flush=True)
exec(input())
for found in surveys:
    _core.add_to_table(sys.argv[1], found.bucket, found.candidates[0], [])
"""


def test_writers_lose_none_of_each_others_entries(tmp_path):
    path = tmp_path / "table.json"
    writers = [start_python(ADD_ENTRIES, path, *range(first, 80, 2)) for first in (40, 41)]
    assert [writer.stdout.readline() for writer in writers] == ["ready\n"] * 2
    for writer in writers:
        print(file=writer.stdin, flush=True)
    assert [writer.communicate()[1] for writer in writers] == ["", ""]
    assert sorted(entry["key"]["head_dim"] for entry in entries_of(path)) == list(range(40, 80))


@pytest.mark.parametrize("handler", ["SIG_DFL", "SIG_IGN"], ids=["killed", "disk full"])
def test_interrupted_write_leaves_the_table(handler, table, problem):
    """A limit on the size of files stops the writer half way."""
    before = table.read_bytes()
    writer = start_python(ADD_ENTRIES, table, 64)
    limits = "r.setrlimit(r.RLIMIT_CORE, (0, 0)); r.setrlimit(r.RLIMIT_FSIZE, (500, 500))"
    _, error = writer.communicate(f"import resource as r, signal as s; s.signal(s.SIGXFSZ, s.{handler}); {limits}\n")
    if handler == "SIG_DFL":
        assert writer.returncode == -signal.SIGXFSZ
    else:
        assert f"cannot write {table}: File too large" in error
        assert list(table.parent.iterdir()) == [table]
    assert table.read_bytes() == before
    add(table, Problem(LONG.but(dim=64), "cpu"))
    assert len(entries_of(table)) == 3
