"""Writing a file so that a failure or an interruption leaves the earlier one whole."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a draft with the same suffix, which takes the place of `path` if the block succeeds.

    A link stays one, and a file keeps its permissions. A device, a pipe, an open descriptor such as /dev/stdout or an
    empty file has nothing to lose and may have a reader already, so the draft is appended to it.
    """
    path = Path(path)
    if _is_appended_to(path):
        with path.open("ab") as stream, TemporaryDirectory() as folder:
            draft = Path(folder, f"draft{path.suffix}")
            draft.touch()
            yield draft
            stream.write(draft.read_bytes())
        return
    with _draft_beside(path) as draft:
        yield draft
        with draft.open("rb") as written:
            os.fsync(written.fileno())  # or a power cut could leave the name without the contents
        draft.replace(os.path.realpath(path))


def check_writable(path: Path) -> None:
    """Raises the OSError with which `replacing` would refuse, and changes nothing."""
    if not path.is_fifo():  # whose reader would take this for the end
        with path.open("ab") if _is_appended_to(path) else _draft_beside(path):
            pass


def holds_data(path: Path) -> bool:
    """Whether writing to `path` would replace something."""
    return path.is_file() and path.stat().st_size > 0 and not _is_descriptor(path)


def _is_appended_to(path: Path) -> bool:
    return path.exists() and not holds_data(path)


def _is_descriptor(path: Path) -> bool:
    """/dev/stdout leads through /proc to whichever file the shell has opened."""
    if not path.is_symlink():
        return False
    return path.parent.resolve().is_relative_to("/proc") or _is_descriptor(path.parent / path.readlink())


@contextmanager
def _draft_beside(path: Path) -> Iterator[Path]:
    with suppress(FileNotFoundError):
        os.close(os.open(path, os.O_WRONLY))  # renaming would not respect a file that is read-only
    draft = Path(os.path.realpath(path)).with_name(f".rapt-{secrets.token_hex(8)}{path.suffix}")
    try:
        draft.touch(exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None  # the caller does not know the draft's name
    try:
        with suppress(FileNotFoundError):
            shutil.copymode(path, draft)
        yield draft
    finally:
        draft.unlink(missing_ok=True)
