"""Time and check Rapt beside the other attention libraries that are installed."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from rapt._cli import flags
from rapt._cli.bench import shape
from rapt._cli.bench.case import Case
from rapt._cli.bench.suites import SUITES
from rapt._cli.usage import UsageError

_SAVED_SUITES = {"extend-v1", "extend-v2"}  # which write their table and plot unasked
_SUITE_NAMES = ", ".join(SUITES["cuda"])


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{_SUITE_NAMES} (default: all of these), or host")
    parser.add_argument("--filter", metavar="TEXT", help="only the cases with this in their name")
    flags.add_device(parser)
    parser.add_argument("--csv", type=Path, metavar="FILE", help="write every library's time and error")
    parser.add_argument("--plot", type=Path, metavar="FILE", help=f"draw the results: {', '.join(flags.PLOT_SUFFIXES)}")
    shape.add_arguments(parser)


def execute(args: Namespace) -> int:
    from rapt._cli.bench import runs  # with rich, which the other commands do without

    device, single = flags.choose_device(args.device), shape.parse(args)
    if "host" in args.suites:
        if len(args.suites) > 1 or single or args.filter or args.csv or args.plot:
            raise UsageError("host takes no other suite, shape, --filter, --csv or --plot")
        if device.type != "cuda":
            raise UsageError("host times GPU launches, so it needs a GPU")
        return runs.time_host(device)
    if single and (args.suites or args.filter):
        raise UsageError("give either a shape, or suites and --filter")
    cases = [("shape", single)] if single else _select_cases(SUITES[device.type], args.suites, args.filter or "")
    if args.suites and _SAVED_SUITES.issuperset(args.suites):
        stem = "+".join(args.suites)
        args.csv, args.plot = args.csv or Path(f"{stem}.csv"), args.plot or Path(f"{stem}.png")
    flags.check_outputs(args.csv, args.plot)
    return runs.time_cases(cases, device, args.csv, args.plot)


def _select_cases(suites: dict[str, list[Case]], names: list[str], text: str) -> list[tuple[str, Case]]:
    if unknown := [name for name in names if name not in suites]:
        raise UsageError(f"no suite is named {unknown[0]!r}; there are {_SUITE_NAMES} and host")
    cases = [(name, case) for name in dict.fromkeys(names or suites) for case in suites[name] if text in case.name]
    if not cases:
        raise UsageError(f"--filter: no case has {text!r} in its name")
    return cases
