"""The `cudamem` command: parses its arguments and reports failures in one line."""

import argparse
import sys
from collections.abc import Sequence

import cudamem as cm
from cudamem.cli import demo, info, plot


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="cudamem", description="A fast GPU memory runtime.")
    parser.add_argument("--version", action="version", version=f"cudamem {cm.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser("info", help="show the driver, the devices and what they support")
    command.set_defaults(run=lambda _: info.run())

    command = commands.add_parser("demo", help="send an array to the GPU and back, and time it")
    command.add_argument("file", nargs="?", help="a .npy file (default: generated data)")
    command.set_defaults(run=lambda args: demo.run(args.file))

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
