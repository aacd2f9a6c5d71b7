"""Reads and checks the `DISTOPT_*` environment variables."""

import difflib
import logging
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from distopt.base.errors import DistoptError

GRACE_SECONDS = DROP_SECONDS = 30.0
LONGEST_WAIT_SECONDS = 1e7
LARGEST_BUCKET_BYTES = 1 << 40

_TRANSPORTS = ("auto", "mpi", "torch")
_NETWORKS = ("auto", "mpi", "zeromq")
_OVERLAPS = {"": None, "auto": None, "on": True, "off": False}
_SWITCH = {"1": True, "0": False, "true": True, "false": False}
_LOG_LEVELS = {
    "trace": logging.DEBUG,
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "fatal": logging.CRITICAL,
}
_HOROVOD_FALLBACKS = {
    "STALL_WARNING_SECONDS": "HOROVOD_STALL_CHECK_TIME_SECONDS",
    "TIMEOUT_SECONDS": "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS",
    "STALL_CHECK_DISABLE": "HOROVOD_STALL_CHECK_DISABLE",
    "LOG_LEVEL": "HOROVOD_LOG_LEVEL",
    "TIMELINE": "HOROVOD_TIMELINE",
    "TIMELINE_MARK_CYCLES": "HOROVOD_TIMELINE_MARK_CYCLES",
    "FUSION_THRESHOLD": "HOROVOD_FUSION_THRESHOLD",
}
_PREFIX = "DISTOPT_"
_NAMES = (
    "TRANSPORT",
    "NETWORK",
    "SECRET",
    "ENCRYPT",
    "OVERLAP",
    "GRACE_SECONDS",
    "DROP_SECONDS",
    *_HOROVOD_FALLBACKS,
)
# What may be written for a setting, and the setting.
_SPELLINGS = {
    **{name.removesuffix("_SECONDS"): name for name in _NAMES},
    **{horovods.removeprefix("HOROVOD_"): name for name, horovods in _HOROVOD_FALLBACKS.items()},
    **{name: name for name in _NAMES},
}


@dataclass(frozen=True)
class Settings:
    transport: str
    stall_warning_seconds: float
    timeout_seconds: float | None
    log_level: int
    timeline: str | None = None
    fusion_threshold: int | None = None  # bytes in a bucket
    overlap: bool | None = None  # None: where it pays
    marks_cycles: bool = False
    warns_of_stalls: bool = True
    grace_seconds: float = GRACE_SECONDS
    network: str = "auto"
    secret: bytes = field(default=b"", repr=False)
    encrypts: bool = False
    is_elastic: bool = False  # which the launcher decides
    drop_seconds: float = DROP_SECONDS


def read_settings(environment: Mapping[str, str] = os.environ) -> Settings:
    _refuse_misspellings(environment)
    is_unchecked = _switch(environment, "STALL_CHECK_DISABLE")
    if is_unchecked:  # Horovod's deadline is part of its check
        environment = {**environment, _HOROVOD_FALLBACKS["TIMEOUT_SECONDS"]: ""}
    timeline = _look_up(environment, "TIMELINE")[1]
    network, encrypts = _choice(environment, "NETWORK", _NETWORKS), _switch(environment, "ENCRYPT")
    if encrypts and network == "mpi":
        raise DistoptError("MPI cannot encrypt. Unset DISTOPT_NETWORK or DISTOPT_ENCRYPT.")
    return Settings(
        network="zeromq" if encrypts else network or "auto",
        secret=os.fsencode(_look_up(environment, "SECRET")[1]),
        encrypts=encrypts,
        transport=_choice(environment, "TRANSPORT", _TRANSPORTS) or "auto",
        stall_warning_seconds=_seconds(environment, "STALL_WARNING_SECONDS") or 60.0,
        timeout_seconds=_seconds(environment, "TIMEOUT_SECONDS") or None,
        log_level=_LOG_LEVELS[_choice(environment, "LOG_LEVEL", _LOG_LEVELS) or "warning"],
        timeline=None if timeline in ("", "DYNAMIC") else timeline,
        fusion_threshold=_bytes(environment, "FUSION_THRESHOLD"),
        overlap=_OVERLAPS[_choice(environment, "OVERLAP", ("auto", "on", "off"))],
        marks_cycles=_switch(environment, "TIMELINE_MARK_CYCLES"),
        warns_of_stalls=not is_unchecked,
        grace_seconds=_seconds(environment, "GRACE_SECONDS", GRACE_SECONDS),
        drop_seconds=_seconds(environment, "DROP_SECONDS") or DROP_SECONDS,
    )


def is_setting(variable: str) -> bool:
    return variable.startswith(_PREFIX) or variable in _HOROVOD_FALLBACKS.values()


def unknown_variables(environment: Mapping[str, str] = os.environ) -> str | None:
    """A warning of those that resemble no setting. A script or Kubernetes may have made them."""
    names = [name for name in _others(environment) if name.startswith(_PREFIX)]
    return (
        f"these variables are not distopt's, and have no effect: {names!s:.500}" if names else None
    )


def _others(environment: Mapping[str, str]) -> list[str]:
    known = {_PREFIX + name for name in _NAMES}
    return sorted(name for name in environment.keys() - known if environment[name].strip())


def _refuse_misspellings(environment: Mapping[str, str]) -> None:
    for variable in _others(environment):
        words = variable[:100].upper().replace("DIST_OPT", "DISTOPT").replace("-", "_")
        prefix, _, name = words.partition("_")
        if not prefix or not difflib.get_close_matches(prefix + "_", [_PREFIX], cutoff=0.85):
            continue
        if meant := difflib.get_close_matches(name, _SPELLINGS, n=1, cutoff=0.75):
            raise DistoptError(
                f"The variable {variable!r:.100} is not a setting. Rename it to "
                f"{_PREFIX}{_SPELLINGS[meant[0]]}, or unset it."
            )


def _look_up(environment: Mapping[str, str], setting: str) -> tuple[str, str]:
    """The variable that holds a setting, and its value, which is empty if it is unset."""
    for variable in (_PREFIX + setting, _HOROVOD_FALLBACKS.get(setting, "")):
        if value := environment.get(variable, "").strip():
            return variable, value
    return "", ""


def _choice(environment: Mapping[str, str], setting: str, valid: Collection[str]) -> str:
    variable, value = _look_up(environment, setting)
    if value and value.lower() not in valid:
        raise DistoptError(f"{variable} must be one of {', '.join(valid)}, not {value!r}.")
    return value.lower()


def _switch(environment: Mapping[str, str], setting: str) -> bool:
    return _SWITCH[_choice(environment, setting, _SWITCH) or "0"]


def _seconds(environment: Mapping[str, str], setting: str, default: float = 0.0) -> float:
    variable, value = _look_up(environment, setting)
    try:
        seconds = float(value or default)
    except ValueError:
        seconds = -1.0
    if not 0 <= seconds <= LONGEST_WAIT_SECONDS:
        raise DistoptError(
            f"{variable} must be a number of seconds from 0 to {LONGEST_WAIT_SECONDS:.0f}, "
            f"such as 60 or 0.5, not {value!r}."
        )
    return seconds


def _bytes(environment: Mapping[str, str], setting: str) -> int | None:
    variable, value = _look_up(environment, setting)
    if value and not (value.isdecimal() and len(value) < 20 and int(value) <= LARGEST_BUCKET_BYTES):
        raise DistoptError(
            f"{variable} must be a whole number of bytes from 0 to {LARGEST_BUCKET_BYTES}, "
            f"such as 4194304, not {value!r}."
        )
    return int(value) if value else None
