"""Time Rapt's choices of kernel, tile and split policy, and write those that beat the default to a table."""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from rapt import _core
from rapt._cli import flags
from rapt._cli.bench import suites, timing
from rapt._cli.tune import shapes
from rapt._cli.usage import UsageError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=suites.NAMES)
    parser.add_argument("--filter", metavar="TEXT", help="only the cases with this in their name")
    flags.add_device(parser)
    flags.add_back_to_back(parser)
    text = "the table to write or add to; default %(default)s"
    parser.add_argument("--out", type=Path, metavar="FILE", default="rapt-tuning.json", help=text)
    parser.add_argument("--verbose", action="store_true", help="print every candidate's time")
    shapes.add_arguments(parser)


def execute(args: Namespace) -> int:
    from rapt._cli.tune.sweep import Sweep  # with rich, which the other commands do without

    device, cases = flags.choose_device(args.device), [("shape", case) for case in shapes.parse(args)]
    if (args.suites or args.filter) if cases else not args.suites:
        raise UsageError("give either a shape, or suites and --filter")
    if os.environ.get("RAPT_BATCH_INVARIANT") == "1":
        raise UsageError("RAPT_BATCH_INVARIANT is set, and batch-invariant calls ignore tables")
    cases = cases or suites.select(device.type, args.suites, args.filter or "")
    try:
        _core.prepare_table(args.out)
        return Sweep(timing.choose_method(device, args.back_to_back), args.out, args.verbose).run(cases)
    except ValueError as error:  # about the table: the sweep reports what goes wrong with a case
        raise UsageError(str(error)) from None
