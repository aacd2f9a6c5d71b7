import logging
import math

import pytest

from distopt import DistoptError
from distopt.world.launcher import find_launcher
from distopt.world.settings import Settings, read_settings, unknown_variables
from distopt.world.topology import cpu_quota


def test_defaults():
    expected = Settings("auto", 60, None, logging.WARNING)
    assert read_settings({}) == expected
    assert read_settings({"DISTOPT_TRANSPORT": " ", "DISTOPT_TIMEOUT_SECONDS": "0"}) == expected


def test_horovods_variables_are_the_fallback():
    environment = {
        "DISTOPT_TRANSPORT": "MPI",
        "DISTOPT_STALL_WARNING_SECONDS": "0.5",
        "HOROVOD_STALL_CHECK_TIME_SECONDS": "7",
        "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": "9",
        "HOROVOD_LOG_LEVEL": "trace",
    }
    assert read_settings(environment) == Settings("mpi", 0.5, 9, logging.DEBUG)


def test_horovods_switches_and_timeline():
    unchecked = {"HOROVOD_STALL_CHECK_DISABLE": "1", "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": "9"}
    settings = read_settings(unchecked)
    assert (settings.warns_of_stalls, settings.timeout_seconds) == (False, None)
    assert read_settings({**unchecked, "DISTOPT_TIMEOUT_SECONDS": "5"}).timeout_seconds == 5
    assert read_settings({**unchecked, "DISTOPT_STALL_CHECK_DISABLE": "0"}).timeout_seconds == 9

    settings = read_settings({"HOROVOD_TIMELINE": "a b.json", "HOROVOD_TIMELINE_MARK_CYCLES": "1"})
    assert (settings.timeline, settings.marks_cycles) == ("a b.json", True)
    settings = read_settings({"HOROVOD_TIMELINE": "DYNAMIC", "HOROVOD_FUSION_THRESHOLD": "0"})
    assert (settings.timeline, settings.fusion_threshold) == (None, 0)


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("HOROVOD_STALL_CHECK_DISABLE", "maybe"),
        *(("HOROVOD_FUSION_THRESHOLD", value) for value in ("-1", "64M", "9" * 30)),
        ("DISTOPT_TRANSPORT", "nccl"),
        ("DISTOPT_LOG_LEVEL", "loud"),
        ("HOROVOD_STALL_CHECK_TIME_SECONDS", "1m"),
        *(("DISTOPT_TIMEOUT_SECONDS", value) for value in ("-1", "nan", "inf", "1e99")),
    ],
)
def test_a_wrong_value_is_named(variable, value):
    with pytest.raises(DistoptError, match=f"{variable} must be .* not '{value}'"):
        read_settings({variable: value})


def test_a_grace_of_zero_is_none_at_all():
    assert read_settings({}).grace_seconds == 30
    assert read_settings({"DISTOPT_GRACE_SECONDS": "0"}).grace_seconds == 0


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("DISTOPT_TIMEOUT", "TIMEOUT_SECONDS"),
        ("DISTOPT_TIMEOUT_SECS", "TIMEOUT_SECONDS"),
        ("DISTOPT_STALL_SHUTDOWN_TIME_SECONDS", "TIMEOUT_SECONDS"),
        ("DISTOPT_TRANSPROT", "TRANSPORT"),
        ("DISTOPT_LOGLEVEL", "LOG_LEVEL"),
        ("distopt_timeline", "TIMELINE"),
        ("DISOPT_OVERLAP", "OVERLAP"),
        ("DISTOTP_OVERLAP", "OVERLAP"),
        ("DIST_OPT_GRACE", "GRACE_SECONDS"),
    ],
)
def test_a_misspelt_variable_is_refused(written, meant):
    with pytest.raises(DistoptError, match=f"'{written}' .* Rename it to DISTOPT_{meant},"):
        read_settings({written: "1"})
    assert read_settings({written: ""}) == read_settings({})


def test_variables_of_others_are_left_alone():
    foreign = dict.fromkeys(["TIMEOUT", "DIST_TIMEOUT", "DISTRO_LOG_LEVEL", "_DISTOPT_PARENT"], "1")
    kubernetes = dict.fromkeys(["DISTOPT_PORT", "DISTOPT_SERVICE_HOST"], "1")
    assert read_settings({**foreign, **kubernetes}) == read_settings({})
    assert unknown_variables({**foreign, "DISTOPT_OVERLAP": "on"}) is None
    assert unknown_variables(kubernetes).endswith(str(list(kubernetes)))


def test_a_containers_cpu_quota(tmp_path):
    path = tmp_path / "cpu.max"
    assert cpu_quota(path) == math.inf
    for text, cores in [("max 100000\n", math.inf), ("250000 100000\n", 2.5)]:
        path.write_text(text)
        assert cpu_quota(path) == cores


def test_the_innermost_launcher_counts():
    batch_script = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4"}
    assert find_launcher(batch_script) is None
    one_of_two = find_launcher({**batch_script, "WORLD_SIZE": "2"})
    assert (one_of_two.size, one_of_two.rank) == (2, None)  # which init() refuses
    nested = find_launcher({"SLURM_STEP_NUM_TASKS": "2", "OMPI_COMM_WORLD_SIZE": "8"})
    assert (nested.name, nested.size) == ("Open MPI's mpirun", 8)
