"""Record what each SM does during one call, as a Perfetto trace and a picture."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import torch

from rapt import _trace
from rapt._cli import flags
from rapt._cli.bench import native, shape
from rapt._cli.bench.case import Case
from rapt._cli.bench.suites import SUITES
from rapt._cli.bench.workload import Workload
from rapt._cli.trace.timeline import Timeline
from rapt._cli.usage import UsageError
from rapt._files import replacing

_FIRST_WORDS = 1 << 16
_LISTED_CASES = 8


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("suite", nargs="?", choices=SUITES["cuda"], metavar="SUITE", help=", ".join(SUITES["cuda"]))
    parser.add_argument("--filter", metavar="TEXT", help="the case's name, or a part that no other name has")
    flags.add_device(parser)
    parser.add_argument("--max-sms", type=shape.positive, metavar="N", help="the most SMs, or CPU threads, to use")
    parser.add_argument("--out", type=Path, metavar="FILE", default="rapt.perfetto-trace", help="default %(default)s")
    parser.add_argument("--plot", type=Path, metavar="FILE", default="rapt-timeline.png", help="default %(default)s")
    shape.add_arguments(parser)


def execute(args: Namespace) -> int:
    device, case = flags.choose_device(args.device), shape.parse(args)
    if (args.suite or args.filter) if case else not args.suite:
        raise UsageError("give either a shape, or a suite and --filter")
    case = case or _find_case(SUITES[device.type][args.suite], args.filter or "")
    flags.check_outputs(args.out, args.plot)
    try:
        description, recording = _record(Workload(case, device), args.max_sms)
    except (TypeError, ValueError, RuntimeError) as error:  # a shape that Rapt refuses, or that is too large
        raise UsageError(f"cannot run {case.name}: {error}".splitlines()[0]) from None

    from rapt._cli.trace.plot import save_plot  # with matplotlib, which is slow to import

    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        title, timeline = f"{case.name} on {gpu.name}", Timeline(recording, "SM", gpu.multi_processor_count)
    else:
        title, timeline = f"{case.name} on the CPU", Timeline(recording, "thread", recording.blocks)
    with replacing(args.out) as trace_draft, replacing(args.plot) as plot_draft:
        _trace.write_perfetto(recording, _trace.EVENT_NAMES, trace_draft)
        save_plot(plot_draft, title, timeline)
    print(title, description, timeline.summary(), f"wrote {args.out} and {args.plot}", sep="\n")
    return 0


def _find_case(cases: list[Case], text: str) -> Case:
    found = [case for case in cases if case.name == text] or [case for case in cases if text in case.name]
    if len(found) == 1:
        return found[0]
    names = [repr(case.name) for case in found or cases]
    listed = ", ".join(names[:_LISTED_CASES]) + (", ..." if len(names) > _LISTED_CASES else "")
    if found:
        raise UsageError(f"--filter must pick one of these {len(found)} cases: {listed}")
    raise UsageError(f"--filter: no case has {text!r} in its name; there are {listed}")


def _record(work: Workload, max_sms: int | None) -> tuple[str, _trace.Recording]:
    """The plan's description, and a run on inputs that the warm-up has pushed out of the caches."""
    plan, options = native.plan_layers(work, max_sms)
    first, words = work.layers[0], _FIRST_WORDS
    while True:  # blocks may claim their items as they go, so only a run shows how many one gets
        buffer = torch.empty(words, dtype=torch.int64, device=work.device)
        for layer in (*work.layers, first):
            plan.run(layer.q, layer.k, layer.v, **options[layer.number] | {"trace": buffer.zero_()})
        recording = _trace.read(buffer)
        if not recording.has_lost_events:
            return plan.describe(first.q, first.k, first.v, **options[0]), recording
        words *= 8
