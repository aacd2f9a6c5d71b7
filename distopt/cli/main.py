"""The `distopt` command."""

import argparse
from collections.abc import Sequence

import distopt
from distopt.cli import doctor, report


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="distopt", epilog="To start a job, use distoptrun.")
    parser.add_argument("--version", action="version", version=distopt.__version__)
    summary = "check the installation, alone or under a launcher; the status is 1 for a problem"
    commands = parser.add_subparsers(required=True, dest="command")
    commands.add_parser("doctor", help=summary, description=summary)
    summary = "say where the time in a timeline went: compute, exchange, and waiting for which rank"
    report.add_arguments(commands.add_parser("report", help=summary, description=summary))
    options = parser.parse_args(arguments)
    return report.main(options) if options.command == "report" else doctor.main()
