"""The command line of `distoptrun`, which is horovodrun's."""

import argparse
import math
import re
import shlex
from collections.abc import Callable, Sequence
from typing import Any

import distopt
from distopt.world.elastic.bounds import COOLDOWN_SECONDS, TIMEOUT_SECONDS
from distopt.world.membership import MOST_RANKS
from distopt.world.settings import LONGEST_WAIT_SECONDS

START_TIMEOUT_SECONDS = 120

# Rows of the reason, and the flags with the number of values that each takes.
_Table = Sequence[tuple[str, dict[str, int]]]


def _switches(*names: str) -> dict[str, int]:
    return {flag: 0 for name in names for flag in (f"--{name}", f"--no-{name}")}


IGNORED: _Table = (
    ("distopt runs nothing on a timer", {"--cycle-time-ms": 1}),
    ("distopt has no cache to set up", {"--cache-capacity": 1, "--disable-cache": 0}),
    (
        "distopt chooses the algorithm from where the ranks are",
        _switches("hierarchical-allreduce", "hierarchical-allgather", "torus-allreduce"),
    ),
    (
        "distopt has nothing to tune",
        {
            **_switches("autotune"),
            "--autotune-log-file": 1,
            "--autotune-warmup-samples": 1,
            "--autotune-steps-per-sample": 1,
            "--autotune-bayes-opt-max-samples": 1,
            "--autotune-gaussian-process-noise": 1,
        },
    ),
    (
        "distopt sets up its own threads and streams",
        {**_switches("mpi-threads-disable"), "--thread-affinity": 1, "--num-nccl-streams": 1},
    ),
    (
        "distoptrun does not use jsrun, which can start the script by itself",
        {"--jsrun": 0},
    ),
    ("--stall-check-shutdown-time-seconds is the deadline", {"--gloo-timeout-seconds": 1}),
    (
        "distopt's messages carry no time; --prefix-output-with-timestamp adds it to all lines",
        {
            **_switches("log-hide-timestamp"),
            "--log-with-timestamp": 0,
            "--log-without-timestamp": 0,
        },
    ),
)
REFUSED: _Table = (
    (
        "distoptrun reads no configuration file. Pass its entries as the flags of the same names, "
        "or set the DISTOPT_* variables",
        {"--config-file": 1},
    ),
)


class _Parser(argparse.ArgumentParser):
    """Tells its own flags from the command's, which argparse alone would look into."""

    def __init__(self) -> None:
        self.values_of: dict[str, int] = {}
        super().__init__(
            prog="distoptrun",
            usage="%(prog)s -np N [flags] command [argument ...]",
            description="Starts a job, with the mpirun that belongs to mpi4py or without MPI.",
            epilog="horovodrun's tuning flags are accepted with a note, and have no effect.",
            allow_abbrev=False,
        )

    def add_argument(self, *flags: str, **details: Any) -> argparse.Action:
        action = super().add_argument(*flags, **details)
        count = action.nargs if isinstance(action.nargs, int) else 1
        self.values_of.update(dict.fromkeys(flags, count))
        return action

    def split(self, words: Sequence[str]) -> tuple[list[str], list[str]]:
        own, rest = list[str](), list(words)
        while rest and rest[0].startswith("-") and (flag := rest.pop(0)) != "--":
            name = flag.partition("=")[0]
            for reason, refused in REFUSED:
                if name in refused:
                    self.error(f"{name}: {reason}.")
            if name not in self.values_of and name[:2] not in ("-p", "-i", "-H"):
                hint = "The number of ranks is -np." if name == "-n" else "See --help."
                self.error(f"there is no flag {name!r}. {hint}")
            if self.values_of.get(flag) == 2:
                own, rest = [*own, flag, *rest[:2]], rest[2:]
                continue
            # Joined, so that a value may start with a dash, as those of --mpi-args do.
            own.append(f"{flag}={rest.pop(0)}" if self.values_of.get(flag) and rest else flag)
        return own, rest


def parse(words: Sequence[str]) -> argparse.Namespace:
    """The flags, with the `command` and the `notes` on flags that have no effect."""
    parser = make_parser()
    own, command = parser.split(words)
    flags = parser.parse_args(own)
    flags.command = command
    given = dict.fromkeys(word.partition("=")[0] for word in own)
    flags.notes = [
        f"{flag} has no effect: {reason}."
        for flag in given
        for reason, ignored in IGNORED
        if flag in ignored
    ]
    if flags.hosts is not None and flags.hostfile is not None:
        parser.error("give either -H or --hostfile, not both.")
    flags.is_elastic = _check_elastic(parser, flags)
    if (flags.gloo or flags.is_elastic) and (flags.mpi or flags.mpi_args or flags.binding_args):
        what = "--gloo" if flags.gloo else "an elastic job"
        parser.error(
            f"{what} starts no mpirun, so --mpi, --mpi-args and --binding-args cannot apply."
        )
    if not flags.check_build:
        if not command:
            parser.error("give a command to run, as in `distoptrun -np 4 python train.py`.")
        if flags.size is None and flags.hosts is None and flags.hostfile is None:
            parser.error("give the number of ranks with -np.")
    return flags


def _check_elastic(parser: _Parser, flags: argparse.Namespace) -> bool:
    has_script = flags.host_discovery_script is not None
    if not (has_script or flags.min_np or flags.max_np):
        tuning = (flags.slots_per_host, flags.elastic_timeout, flags.reset_limit, flags.cooldown)
        if any(each is not None for each in tuning):
            parser.error("these flags are for an elastic job: add --min-np, or leave them out.")
        return False
    if has_script and (flags.hosts is not None or flags.hostfile is not None):
        parser.error("give either --host-discovery-script or the hosts, not both.")
    least, most = flags.min_np or 1, flags.max_np or MOST_RANKS
    if flags.hosts is None and flags.hostfile is None and flags.max_np:
        flags.size = flags.size or flags.min_np
    if not least <= (flags.size or least) <= most:
        parser.error("give -np, which must lie from --min-np to --max-np.")
    if flags.cooldown and not 0 < flags.cooldown[0] <= flags.cooldown[1]:
        parser.error("--blacklist-cooldown-range takes the least and the most seconds, as in 5 60.")
    return True


def make_parser() -> _Parser:
    parser = _Parser()
    seconds, ranks = _number(float, 0, LONGEST_WAIT_SECONDS), _number(int, 1, MOST_RANKS)

    def add(flags: str, metavar: str | None, text: str, **details: Any) -> None:
        kind: dict[str, Any] = {"metavar": metavar} if metavar else {"action": "store_true"}
        parser.add_argument(*flags.split(), help=text, **kind | details)

    parser.add_argument("-v", "--version", action="version", version=distopt.__version__)
    add(
        "-np --num-proc",
        "N",
        "the number of ranks (default: all slots of the hosts)",
        type=ranks,
        dest="size",
    )
    add("--mpi", None, "start the ranks with mpirun (default: if MPI is installed)")
    add("--gloo", None, "start them without MPI, directly or by ssh")
    add("-H --hosts", "HOST:SLOTS,...", "the hosts, which fill up in this order")
    add("-hostfile --hostfile", "FILE", "a line for each host: `host slots=2` or `host:2`")
    add("-p --ssh-port", "PORT", "ssh's port on all hosts", type=_number(int, 1, 65535))
    add("-i --ssh-identity-file", "FILE", "ssh's private key")
    add(
        "--network-interfaces --network-interface",
        "NAME,...",
        "the interfaces for MPI, ZeroMQ, NCCL and Gloo",
        type=_interfaces,
        action="extend",
    )
    add("--tcp", None, "use TCP between hosts, and no RDMA")
    add(
        "--start-timeout",
        "SECONDS",
        f"how long hosts get to start their ranks (default: {START_TIMEOUT_SECONDS}; 0: no limit)",
        type=seconds,
    )
    add("--min-np --min-num-proc", "N", "be elastic, and go on while N ranks are left", type=ranks)
    add("--max-np --max-num-proc", "N", "be elastic, and grow up to N (default: -np)", type=ranks)
    add("--host-discovery-script", "FILE", "be elastic, on the `host:slots` that this prints")
    add("--slots-per-host", "N", "for the hosts that it prints without (default: 1)", type=ranks)
    add(
        "--elastic-timeout",
        "SECONDS",
        f"how long to wait below --min-np (default: {TIMEOUT_SECONDS:g})",
        type=_number(float, 0.001, LONGEST_WAIT_SECONDS),
    )
    add("--reset-limit", "N", "fail after N changes of the ranks", type=_number(int, 0, 10**9))
    add(
        "--blacklist-cooldown-range",
        "SECONDS",
        "how long a host that has failed is left out, at first and at most (default: "
        f"{COOLDOWN_SECONDS[0]:g} {COOLDOWN_SECONDS[1]:g})",
        type=seconds,
        nargs=2,
        dest="cooldown",
    )
    add("--output-filename", "FOLDER", "also write FOLDER/rank.N/stdout and stderr")
    add("-prefix-timestamp --prefix-output-with-timestamp", None, "start lines with the time")
    add("--timeline-filename", "FILE", "write a Chrome trace")
    add("--timeline-mark-cycles", None, "mark each agreement of the ranks in it", default=None)
    add("--no-timeline-mark-cycles", None, "the default", **_opposite("timeline_mark_cycles"))
    add(
        "--fusion-threshold-mb",
        "MIB",
        "the size of a bucket of gradients",
        type=_number(float, 0, 2**20),
    )
    add("--log-level", "LEVEL", "trace, debug, info, warning, error or fatal")
    add("--stall-check-warning-time-seconds", "SECONDS", "warn of such a wait", type=seconds)
    add("--stall-check-shutdown-time-seconds", "SECONDS", "give up after it", type=seconds)
    add("--no-stall-check", None, "neither warn nor give up", default=None)
    add("--stall-check", None, "the default", **_opposite("no_stall_check"))
    add("--mpi-args", "WORDS", "more for mpirun", type=_words, action="extend", default=[])
    add("--binding-args", "WORDS", "mpirun's flags for binding ranks to cores", type=_words)
    add("-cb --check-build", None, "list the frameworks and libraries that were found")
    add("--verbose", None, "show the library, the hosts and mpirun's command line")
    for _, ignored in IGNORED:
        for flag, values in ignored.items():
            add(flag, "VALUE" if values else None, argparse.SUPPRESS)
    return parser


def _opposite(name: str) -> dict[str, Any]:
    return {"action": "store_false", "dest": name, "default": None}


def _number(kind: type[float], lowest: float, highest: float) -> Callable[[str], float]:
    def convert(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not lowest <= value <= highest:
            noun = "a whole number" if kind is int else "a number"
            raise argparse.ArgumentTypeError(
                f"must be {noun} from {lowest} to {highest:.0f}, not {text!r}"
            )
        return value

    return convert


def _interfaces(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if not all(re.fullmatch(r"\w[\w.:-]{0,14}", name, re.ASCII) for name in names):
        raise argparse.ArgumentTypeError(f"must be names such as eth0,eth1, not {text!r}")
    return names


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{str(error).lower()} in {text!r}") from error
