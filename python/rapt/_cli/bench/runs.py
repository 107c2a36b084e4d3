"""A run from start to end: the progress bar, the outputs and the exit status."""

import os
from pathlib import Path

import torch

from rapt import _core
from rapt._cli.bench import host, table
from rapt._cli.bench.case import Case
from rapt._cli.bench.measure import Bench, Result
from rapt._cli.bench.output import Output
from rapt._cli.bench.peers import installed_peers
from rapt._cli.bench.sheet import Sheet
from rapt._cli.bench.timing import Method
from rapt._cli.usage import INTERRUPTED
from rapt._files import replacing


def time_cases(cases: list[tuple[str, Case]], method: Method, csv: Path | None, plot: Path | None) -> int:
    """Takes (suite, case) pairs. The status is 0 if Rapt's result was right for all of them."""
    device_name, peers = _describe(method.device), installed_peers(method.device.type)
    bar = table.new_progress_bar()
    bench = Bench(method, peers, warn=lambda message: bar.console.print(message, soft_wrap=True))
    rows = Output(csv or Path(os.devnull))
    suites: dict[str, list[Result]] = {}
    status = measured = 0
    try:
        with rows.path.open("a", encoding="utf-8", newline="") as file, bar:
            sheet = Sheet(file, device_name, method.name, list(dict.fromkeys(peer.name for peer in peers)))
            task = bar.add_task("", total=len(cases))
            for done, (suite, case) in enumerate(cases):
                bar.update(task, description=f"{suite} {case.name}", completed=done, refresh=True)
                result = bench.measure(suite, case)
                sheet.add(result)
                suites.setdefault(suite, []).append(result)
                status |= not result.is_right
                measured += result.rapt is not None
    except KeyboardInterrupt:
        status = INTERRUPTED
    if not suites:
        rows.abandon()
        return status
    is_complete, title = measured == len(cases), f"{device_name}, {method.name}"
    rows.finish(is_complete)
    for suite, results in suites.items():
        table.print_suite(f"{suite} on {title}", results)
    if plot:
        from rapt._cli.bench.plot import save_plot  # with matplotlib, which is slow to import

        picture = Output(plot)
        with replacing(picture.path) as draft:
            save_plot(draft, title, suites)
        picture.finish(is_complete)
    return status


def time_host(device: torch.device) -> int:
    seconds = host.measure(device)
    rows = table.new_table(f"host time per call on {_describe(device)}", "call", "us", f"over {host.YARDSTICK}")
    for name, value in seconds.items():
        rows.add_row(name, f"{value * 1e6:.1f}", f"{value / seconds[host.YARDSTICK]:.2f}x")
    table.show(rows)
    return 0


def _describe(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU ({_core.cpu_description()})"
