"""Where a run's file goes. Only a complete run takes the place of an earlier one."""

import shutil
import sys
from itertools import chain, count
from pathlib import Path

from rapt._files import holds_data, replacing


class Output:
    """The run writes to `path`: the name that was asked for or, if an earlier file has that, a free one beside it."""

    def __init__(self, asked: Path) -> None:
        self._asked = asked
        labels = chain(["partial"], (f"partial-{number}" for number in count(2)))
        beside = (asked.with_name(f"{asked.stem}.{label}{asked.suffix}") for label in labels)
        self.path = next(path for path in beside if not path.exists()) if holds_data(asked) else asked

    def finish(self, is_complete: bool) -> None:
        if self.path == self._asked:
            return
        if is_complete:
            with replacing(self._asked) as draft:
                shutil.copyfile(self.path, draft)
            self.path.unlink()
        else:
            print(f"the run is incomplete, so it kept {self._asked} and wrote {self.path}", file=sys.stderr)

    def abandon(self) -> None:
        if self.path != self._asked:
            self.path.unlink(missing_ok=True)
