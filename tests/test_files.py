"""Replacing a file."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rapt._files import check_writable, replacing

FILE = Path("results.csv")


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def write(path, text="new"):
    with replacing(path) as draft:
        draft.write_text(text)


def contents():
    return {str(path): path.read_text() for path in Path().rglob("*") if path.is_file()}


def test_the_earlier_file_stays_until_the_block_ends():
    FILE.write_text("earlier")
    with replacing(str(FILE)) as draft:
        draft.write_text("new")
        assert (draft.parent, draft.suffix) == (Path.cwd(), ".csv")
        assert FILE.read_text() == "earlier"
    assert contents() == {"results.csv": "new"}


@pytest.mark.parametrize("before", [{}, {"results.csv": ""}, {"results.csv": "earlier"}])
@pytest.mark.parametrize("failure", [OSError, KeyboardInterrupt])
def test_a_failure_changes_nothing(before, failure):
    for name, text in before.items():
        Path(name).write_text(text)
    with pytest.raises(failure), replacing(FILE) as draft:
        draft.write_text("half")
        raise failure
    assert contents() == before


@pytest.mark.parametrize("is_dangling", [False, True])
def test_a_link_stays_one_and_gives_the_suffix(is_dangling):
    target = Path("elsewhere/target")
    target.parent.mkdir()
    if not is_dangling:
        target.write_text("earlier")
    FILE.symlink_to(target)
    with replacing(FILE) as draft:
        assert (draft.parent, draft.suffix) == (target.parent.resolve(), ".csv")
        draft.write_text("new")
    assert FILE.is_symlink()
    assert target.read_text() == "new"


def test_permissions_are_kept_from_the_first_byte():
    FILE.write_text("earlier")
    FILE.chmod(0o640)
    with replacing(FILE) as draft:
        assert stat.S_IMODE(draft.stat().st_mode) == 0o640
    assert stat.S_IMODE(FILE.stat().st_mode) == 0o640


def test_a_new_file_has_the_usual_permissions():
    usual = Path("usual")
    usual.write_text("new")
    write(FILE)
    assert FILE.stat().st_mode == usual.stat().st_mode


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write any file")
@pytest.mark.parametrize("call", [write, check_writable])
def test_a_read_only_file_is_refused(call):
    FILE.write_text("earlier")
    FILE.chmod(0o444)
    with pytest.raises(PermissionError):
        call(FILE)
    assert contents() == {"results.csv": "earlier"}


@pytest.mark.parametrize("call", [write, check_writable])
@pytest.mark.parametrize("name", ["absent/results.csv", "folder", "loop"])
def test_a_refusal_names_the_callers_path(call, name):
    Path("folder").mkdir()
    Path("loop").symlink_to("loop")
    with pytest.raises(OSError, match=name):
        call(Path(name))
    assert sorted(os.listdir()) == ["folder", "loop"]


def test_a_descriptor_is_appended_to():
    """As /dev/stdout is after `>> log`."""
    Path("log").write_text("earlier ")
    with open("log") as log:
        Path("stdout").symlink_to(f"/proc/self/fd/{log.fileno()}")
        write("stdout")
        assert log.read() == "earlier new"


def test_whoever_holds_an_empty_file_open_can_read_it():
    with FILE.open("w+") as held:
        write(FILE)
        assert held.read() == "new"


def test_a_pipe_stays_one():
    os.mkfifo(FILE)
    check_writable(FILE)
    with ThreadPoolExecutor() as threads:
        received = threads.submit(FILE.read_text)
        write(FILE)
    assert received.result() == "new"
    assert FILE.is_fifo()


def test_checking_leaves_nothing_behind():
    FILE.write_text("earlier")
    Path("link").symlink_to("absent")
    for name in ("results.csv", "new.csv", "link"):
        check_writable(Path(name))
    assert contents() == {"results.csv": "earlier"}
