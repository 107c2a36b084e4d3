"""Time and check Rapt beside the other attention libraries that are installed."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from rapt._cli import flags
from rapt._cli.bench import shape, suites, timing
from rapt._cli.usage import UsageError

_SAVED_SUITES = {"extend-v1", "extend-v2"}  # which write their table and plot unasked


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{suites.NAMES} (default: all of these), or host")
    parser.add_argument("--filter", metavar="TEXT", help="only the cases with this in their name")
    flags.add_device(parser)
    flags.add_back_to_back(parser)
    parser.add_argument("--csv", type=Path, metavar="FILE", help="write every library's time and error")
    parser.add_argument("--plot", type=Path, metavar="FILE", help=f"draw the results: {', '.join(flags.PLOT_SUFFIXES)}")
    shape.add_arguments(parser)


def execute(args: Namespace) -> int:
    from rapt._cli.bench import runs  # with rich, which the other commands do without

    device, single = flags.choose_device(args.device), shape.parse(args)
    if "host" in args.suites:
        if len(args.suites) > 1 or single or args.filter or args.csv or args.plot or args.back_to_back:
            raise UsageError("host takes no other suite, shape, --filter, --csv, --plot or --back-to-back")
        if device.type != "cuda":
            raise UsageError("host times GPU launches, so it needs a GPU")
        return runs.time_host(device)
    if single and (args.suites or args.filter):
        raise UsageError("give either a shape, or suites and --filter")
    cases = [("shape", single)] if single else suites.select(device.type, args.suites, args.filter or "")
    if args.suites and _SAVED_SUITES.issuperset(args.suites):
        stem = "+".join(args.suites)
        args.csv, args.plot = args.csv or Path(f"{stem}.csv"), args.plot or Path(f"{stem}.png")
    flags.check_outputs(args.csv, args.plot)
    return runs.time_cases(cases, timing.choose_method(device, args.back_to_back), args.csv, args.plot)
