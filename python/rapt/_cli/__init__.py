"""The `rapt` command."""

import sys
from collections.abc import Sequence

from rapt._cli import info, run
from rapt._cli.bench import command as bench_command
from rapt._cli.trace import command as trace_command
from rapt._cli.tune import command as tune_command
from rapt._cli.usage import Parser, UsageError


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else list(argv)
    parser = Parser(prog="rapt", description="Ragged and paged attention for LLM serving.", allow_abbrev=False)
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    modules = {"run": run, "info": info, "bench": bench_command, "tune": tune_command, "trace": trace_command}
    for name, module in modules.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        command.set_defaults(execute=module.execute, argv=argv[1:])
        module.add_arguments(command)
    args = parser.parse_args(argv)
    try:
        return int(args.execute(args))
    except UsageError as error:
        commands.choices[args.command].error(str(error))
