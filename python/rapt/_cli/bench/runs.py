"""A run from start to end: the progress bar, the outputs and the exit status."""

import os
from pathlib import Path

import torch

from rapt import _core
from rapt._cli.bench import host, table
from rapt._cli.bench.case import Case
from rapt._cli.bench.measure import Bench, Result
from rapt._cli.bench.peers import installed_peers
from rapt._cli.bench.sheet import Sheet
from rapt._cli.bench.timing import Method
from rapt._cli.usage import INTERRUPTED


def time_cases(cases: list[tuple[str, Case]], method: Method, csv: Path | None, plot: Path | None) -> int:
    """Takes (suite, case) pairs. The status is 0 if Rapt's result was right for all of them."""
    device_name, peers = _describe(method.device), installed_peers(method.device.type)
    bar = table.new_progress_bar()
    bench = Bench(method, peers, warn=lambda message: bar.console.print(message, soft_wrap=True))
    suites: dict[str, list[Result]] = {}
    status = 0
    try:
        with open(csv or os.devnull, "w", newline="") as file, bar:
            sheet = Sheet(file, device_name, method.name, [peer.name for peer in peers])
            task = bar.add_task("", total=len(cases))
            for done, (suite, case) in enumerate(cases):
                bar.update(task, description=f"{suite} {case.name}", completed=done, refresh=True)
                result = bench.measure(suite, case)
                sheet.add(result)
                suites.setdefault(suite, []).append(result)
                status |= not result.is_right
    except KeyboardInterrupt:
        status = INTERRUPTED
    for suite, results in suites.items():
        table.print_suite(f"{suite} on {device_name}, {method.name}", results)
    if plot and suites:
        from rapt._cli.bench.plot import save_plot  # with matplotlib, which is slow to import

        save_plot(plot, f"{device_name}, {method.name}", suites)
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
