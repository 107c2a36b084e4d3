"""Results as CSV."""

import csv
from typing import TextIO

from rapt._cli.bench.measure import Result


class Sheet:
    """Writes each row through at once, so that a run that is cut short keeps what it measured."""

    def __init__(self, file: TextIO, device: str, method: str, peers: list[str]) -> None:
        self._file = file
        self._run = {"device": device, "timing": method}
        columns = ["device", "suite", "case", "bytes", "flops", "right"]
        columns += [f"{library}_{figure}" for library in ("rapt", *peers) for figure in ("us", "error")]
        self._writer = csv.DictWriter(file, [*columns, "timing"], lineterminator="\n")
        self._writer.writeheader()

    def add(self, result: Result) -> None:
        case = result.case
        row: dict[str, object] = {**self._run, "suite": result.suite, "case": case.name}
        row |= {"bytes": case.bytes, "flops": case.flops, "right": int(result.is_right)}
        for library, timing in {"rapt": result.rapt, **result.peers}.items():
            if timing:
                row[f"{library}_us"] = f"{timing.seconds * 1e6:.2f}" if timing.seconds else ""
                row[f"{library}_error"] = f"{timing.error:.2e}"
        self._writer.writerow(row)
        self._file.flush()
