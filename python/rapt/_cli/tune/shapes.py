"""A model's cases: the flags of one shape, and those for what else a table tells calls apart by."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from itertools import product

from rapt._cli.bench import shape
from rapt._cli.bench.case import Case
from rapt._cli.usage import UsageError

_LISTS = ("batch", "q_len", "kv_len")
_FEATURES = ("fresh", "window", "sinks", "temperature_length", "mask")


def add_arguments(parser: ArgumentParser) -> None:
    shape.add_arguments(parser)
    flags = parser.add_argument_group("more about that shape")
    flags.add_argument("--each", action="store_true", help="a case for each combination of the lists, not one mix")
    flags.add_argument("--fresh", action="store_true", help="the queries' own keys come in separate tensors")
    flags.add_argument("--window", type=shape.positive, metavar="N", help="a query sees this many keys before its own")
    flags.add_argument("--sinks", action="store_true", help="one more logit per head")
    flags.add_argument("--temperature-length", type=shape.positive, metavar="N", help="as for rapt.attention")
    flags.add_argument("--mask", choices=("all", "fresh"), help="a custom mask over all keys, or the fresh ones")


def parse(args: Namespace) -> list[Case]:
    """Empty if no flag describes a shape."""
    features = {name: value for name in _FEATURES if (value := getattr(args, name))}
    if (features or args.each) and not args.kv_len:
        raise UsageError("a shape needs --kv-len")
    if args.mask == "fresh" and not args.fresh:
        raise UsageError("--mask fresh needs --fresh")
    if args.non_causal and (args.mask or args.fresh):
        raise UsageError("--non-causal goes with neither --mask nor --fresh")
    if args.fresh and args.page_size not in (None, 1):
        raise UsageError("--fresh needs pages of one key")
    label = "".join(f" {name}" if value is True else f" {name}={value}" for name, value in features.items())
    if args.fresh:
        features["page_size"] = 1
    cases = map(shape.parse, _combinations(args) if args.each else [args])
    return [replace(case, name=case.name + label, **features) for case in cases if case]


def _combinations(args: Namespace) -> list[Namespace]:
    singles = product(*([[value] for value in getattr(args, name) or [1]] for name in _LISTS))
    return [Namespace(**vars(args) | dict(zip(_LISTS, single, strict=True))) for single in singles]
