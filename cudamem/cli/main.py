"""The `cudamem` command: parses its arguments and reports failures in one line."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

import cudamem as cm
from _cudamem_startup.libraries import BY_DEFAULT, LIBRARIES
from cudamem.cli import demo, info, plot, run


def _add_run_options(command: argparse.ArgumentParser) -> None:
    command.usage = "%(prog)s [options] (script.py | -m module | command) [argument ...]"
    command.epilog = "The options apply to each Python process that the program starts."
    option = command.add_argument
    option(
        "--with",
        dest="names",
        default="all",
        help=f"libraries, with commas, of {', '.join(LIBRARIES)} "
        f"(default: all, which is {','.join(BY_DEFAULT)}, where they can be installed)",
    )
    option("--max-size", metavar="N", help="limit each device's pool, say to 8GiB")
    option(
        "--record",
        metavar="FILE",
        help="save a trace of device 0's pool, as .csv or .csv.gz; "
        "other devices and processes get files beside it",
    )
    option("--report", action="store_true", help="print the pools' and copies' figures at exit")
    option("--no-copies", action="store_true", help="leave the libraries' host copies alone")
    option("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    option("command", nargs=argparse.REMAINDER, help="the program, and its arguments")

    def start(args: argparse.Namespace) -> NoReturn:
        words = args.command[1:] if args.command[:1] == ["--"] else args.command
        if not words:
            command.error("a script or a module is required, or a command")
        run.run(
            words,
            is_module=args.is_module,
            names=args.names,
            max_size=args.max_size,
            record=args.record,
            report=args.report,
            copies=not args.no_copies,
        )

    command.set_defaults(run=start)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="cudamem", description="A fast GPU memory runtime.")
    parser.add_argument("--version", action="version", version=f"cudamem {cm.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser("info", help="show the driver, the devices and what they support")
    command.set_defaults(run=lambda _: info.run())

    command = commands.add_parser("demo", help="send an array to the GPU and back, and time it")
    command.add_argument("file", nargs="?", help="a .npy file (default: generated data)")
    command.set_defaults(run=lambda args: demo.run(args.file))

    summary = "run a Python program with its GPU libraries on one pool"
    _add_run_options(commands.add_parser("run", help=summary, allow_abbrev=False))

    command = commands.add_parser("plot", help="draw a trace that MemPool.record saved")
    command.add_argument("file", help="the trace, as CSV or gzipped CSV")
    command.add_argument("-o", "--output", help="the picture (default: the trace's name, as .png)")
    command.set_defaults(run=lambda args: plot.run(args.file, args.output))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    args = _parser().parse_args(argv)
    try:
        status: int = args.run(args)
    except (cm.CudaError, OSError, ValueError, MemoryError, ModuleNotFoundError) as error:
        print(f"cudamem: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return status
