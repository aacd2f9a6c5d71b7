"""Ranks are lost and added under distoptrun, and the result is that of one undisturbed process."""

import itertools
import json
import os
import re
import signal
import subprocess
import time
from types import SimpleNamespace

import pytest

import distopt
from commands import DISTOPTRUN, none_left_of, wait_until
from distopt.world.elastic.bounds import Bounds
from distopt.world.elastic.coordinator import Coordinator
from elastic.plain import assert_undisturbed
from elastic.support import QUICK, Job, list_hosts, run, write_script
from hosts.namespaces import hosts_or_skip

OPENING = "from elastic.plain import *\nfrom elastic.support import *\n"
ENDLESS = OPENING + "train(make_state(), pause=0.005)"


def test_a_loss_at_every_moment(tmp_path):
    program = """if True:
        from distopt.elastic import objects
        from distopt.world.elastic import seat
        from distopt.world.group import Group

        trained = []

        def dying(owner, name, rank, after):
            plain = getattr(owner, name)
            def function(*args, **kwargs):
                if os.path.exists(f"once-{after}") and distopt.is_initialized():
                    if rank is not None:
                        die_once(name, rank)
                    elif not trained:  # ranks have no new numbers yet
                        die_once(name, distopt.rank())
                return plain(*args, **kwargs)
            setattr(owner, name, function)

        # Each kills in the recovery from the one before, and spares one that has the state.
        dying(seat.Seat, "_allgather", None, "last")
        dying(Group, "connect", None, "_allgather")
        dying(objects, "share", 0, "connect")
        dying(objects.ObjectState, "restore", 2, "share")
        dying(objects.Snapshot, "copied", 1, "restore")
        dying(objects.ObjectState, "_write_last", 1, "copied")
        dying(seat.Seat, "finish", 0, "_write_last")

        def at(place, step):
            trained.append(step)
            faults = {
                ("before the exchange", 0): 0,
                ("in the update", 4): 0,
                ("after the commit", 8): 2,
                ("before the exchange", 9): 1,
            }
            if (place, step) in faults:
                die_once(f"{place} {step}", faults[place, step])
            if step == 13:
                die_once("last", 1)

        print("returned", train(make_state(), 20, at))
    """
    job = run(tmp_path, "-np 3 --min-np 3 --blacklist-cooldown-range 0.1 0.1", OPENING + program)
    assert job.status == 0 and job.out.count("returned 20") == 3
    assert len(list(tmp_path.glob("once-*"))) == job.err.count("killed by signal 9") == 12
    assert_undisturbed(tmp_path, 20)


def test_survivors_keep_their_processes_and_slots_while_a_newcomer_builds(tmp_path):
    program = """if True:
        state = make_state()
        print("built as", distopt.rank(), "of", distopt.size(), "in slot", distopt.local_rank())
        if os.path.exists("starts"):
            try:
                distopt.barrier()
            except distopt.PeerLostError as error:
                print(error)
            while not os.path.exists("built"):
                time.sleep(0.02)
        train(state, pause=0.005)
    """
    with Job(tmp_path, "-np 3 --min-np 2 --output-filename logs", OPENING + program) as job:
        first = job.of_size(3)
        os.kill(first[0]["pid"], signal.SIGKILL)
        second = job.of_size(2)
        wait_until(lambda: "cannot communicate before" in job.out)
        (tmp_path / "built").touch()
        third = job.of_size(3, after=2)
        with none_left_of(job.process):
            assert job.finish() == 0
    # A survivor that has completed one more commit comes first.
    slots = {each["pid"]: each["local_rank"] for each in third[:2]}
    assert slots == {first[1]["pid"]: 1, first[2]["pid"]: 2} and third[2]["local_rank"] == 0
    assert third[0]["step"] > second[0]["step"]
    assert "built as 2 of 3 in slot 0" in (tmp_path / "logs/rank.3/stdout").read_text()
    assert_undisturbed(tmp_path)


@pytest.mark.full
def test_a_stopped_rank_is_dropped_and_a_slow_one_is_not(tmp_path):
    program = """if True:
        import ctypes

        def at(place, step):
            if (place, step, distopt.rank()) == ("in the update", 2, 1) and once("slow"):
                ctypes.PyDLL(None).sleep(3)  # with the GIL
            if step == 5:
                die_once("stop", 0, signal.SIGSTOP)

        train(make_state(), 10, at)
    """
    with Job(tmp_path, "-np 3 --min-np 2", OPENING + program, QUICK) as job:
        job.of_size(3)
        with none_left_of(job.process):
            assert job.status == 0
    assert job.err.count("has not been heard for") == 1 and "worker 1 on" not in job.err
    assert_undisturbed(tmp_path, 10)


@pytest.mark.parametrize(
    ("fault", "status", "cause"),
    [
        ("1 / 0", 1, "worker 1 on .* raised ZeroDivisionError"),
        ("sys.exit(3)", 3, "worker 1 on .* exited with status 3"),
        ("distopt.allreduce(1, name='odd')", 1, "MismatchError"),
    ],
)
def test_an_error_of_the_scripts_own_is_not_retried(tmp_path, fault, status, cause):
    at = f"lambda place, step: step == 3 and distopt.rank() == 1 and {fault}"
    job = run(tmp_path, "-np 3 --min-np 1", f"{OPENING}train(make_state(), 9, {at})", QUICK)
    assert job.status == status and len(job.starts()) == 3
    assert re.search(f"first failure: .*{cause}", job.err)


@pytest.mark.full
@pytest.mark.parametrize(
    ("flags", "fault", "message"),
    [
        ("--min-np 2", "distopt.rank() == 1", "Ranks were lost 10 times between two commits"),
        ("--min-np 2 --reset-limit 1", "distopt.rank() == 1", "more than 1 times"),
        ("--min-np 1", "kill_all()", "Every rank that held the state is lost"),
    ],
    ids=["again-and-again", "reset-limit", "all-at-once"],
)
def test_losses_that_end_the_job(tmp_path, flags, fault, message):
    program = f"""if True:
        def kill_all():
            seat = distopt.world.lifecycle.seat()
            seat._await_answer(("beat", seat.commit))  # so that the launcher knows of the commit
            for pid in set(distopt.allgather_object(os.getpid())) - {{os.getpid()}}:
                os.kill(pid, 9)
            return True

        def at(place, step):
            if (place, step) == ("before the exchange", 3):
                {fault} and os.kill(os.getpid(), 9)

        train(make_state(), 9, at)
    """
    job = run(tmp_path, f"-np 2 {flags}", OPENING + program)
    assert job.status == 1 and message in job.err.splitlines()[-1]


@pytest.mark.full
def test_a_crash_is_not_retried_for_ever_where_the_loop_commits_first(tmp_path):
    program = """if True:
        @distopt.elastic.run
        def work(state):
            for state.step in range(state.step, 9):
                state.commit()
                distopt.barrier()
                (state.step, distopt.rank()) == (3, 1) and os.kill(os.getpid(), 9)

        distopt.init()
        work(distopt.elastic.ObjectState(step=0))
    """
    job = run(tmp_path, "-np 2 --min-np 2", OPENING + program)
    assert job.status == 1 and "Ranks were lost 10 times" in job.err


@pytest.mark.full
@pytest.mark.parametrize(("least", "status"), [(1, 0), (2, 1)])
def test_a_loss_in_a_second_call(tmp_path, least, status):
    program = """if True:
        train(state := make_state(), 3)
        train(state, 9, lambda _, step: step == 6 and die_once("kill", 0))
    """
    job = run(tmp_path, f"-np 2 --min-np {least}", OPENING + program)
    assert job.status == status and ("training in one call" in job.err) == bool(status)
    assert_undisturbed(tmp_path, 3 if status else 9)


def test_a_loss_outside_the_function(tmp_path):
    """Before it, the job goes on. After it, nobody would save the model."""
    program = """if True:
        state = make_state()
        die_once("before", 0)
        train(state, 6)
        die_once("after", 0)
    """
    job = run(tmp_path, "-np 2 --min-np 2", OPENING + program)
    assert job.status == 137 and "first failure: worker 1 on" in job.err
    assert_undisturbed(tmp_path, 6)


def test_a_script_that_fails_at_once_is_not_started_again(tmp_path):
    job = run(tmp_path, "-np 2 --min-np 1", "import no_such_module")
    assert job.status == 1 and job.err.count("ModuleNotFoundError") <= 2


@pytest.mark.full
def test_discovery_adds_and_removes_ranks(tmp_path):
    write_script(tmp_path / "find.sh", "cat hosts")
    list_hosts(tmp_path, "localhost\r\nlocalhost\r\n")
    flags = "-np 2 --min-np 1 --max-np 4 --slots-per-host 2 --host-discovery-script find.sh"
    with Job(tmp_path, flags, ENDLESS) as job:
        first = job.of_size(2)
        list_hosts(tmp_path, "localhost:9")
        job.of_size(4)
        list_hosts(tmp_path, "no host at all")
        wait_until(lambda: "The hosts stay as they were" in job.err)
        list_hosts(tmp_path, "localhost:1")
        [last] = job.of_size(1)
        list_hosts(tmp_path, "")
        time.sleep(1.5)
        list_hosts(tmp_path, "localhost:2")
        assert job.of_size(2, after=last["generation"])[0]["pid"] == last["pid"]
        # The only rank that holds the state stays until it has handed that on.
        list_hosts(tmp_path, f"{os.uname().nodename}:1")
        job.generation(lambda ranks: len(ranks) == 1 and ranks[0]["pid"] != last["pid"])
        assert job.finish() == 0 and last["pid"] == first[0]["pid"]
    assert_undisturbed(tmp_path)


@pytest.mark.full
def test_below_the_least_ranks_the_job_waits_saves_and_fails(tmp_path):
    write_script(tmp_path / "find.sh", "cat hosts")
    list_hosts(tmp_path, "localhost:2")
    flags = "-np 2 --elastic-timeout 4 --host-discovery-script find.sh"
    program = OPENING + "train(make_state(checkpoint='run'), pause=0.005)"
    with Job(tmp_path, flags, program) as job:
        job.of_size(2)
        list_hosts(tmp_path, "localhost:1")
        assert job.status == 1
    assert "The job needs 2 ranks, and has had 1 for 4 s" in job.err.splitlines()[-1]
    with Job(tmp_path, "-np 1 --gloo", program) as job:
        assert job.finish() == 0 and job.starts()[0]["step"] > 0
    assert_undisturbed(tmp_path)


@pytest.mark.full
def test_a_host_that_is_cut_off_is_dropped_and_comes_back(tmp_path):
    flags = "-np 3 --min-np 1 -H host0:2,host1:1 --blacklist-cooldown-range 0.5 1"
    with hosts_or_skip(2) as hosts:
        env = {**QUICK, **hosts.environment()}
        with Job(tmp_path, flags, ENDLESS, env, hosts.enter(0)) as job:
            job.of_size(3)
            hosts.cut(1)
            assert {each["host"] for each in job.of_size(2)} == {"host0"}
            # Each attempt holds up the others, so the attempts must become rarer.
            wait_until(lambda: "no new worker for 1 s" in job.err, lambda: job.err)
            hosts.mend(1)
            job.of_size(3, after=2)
            assert job.finish() == 0 and "on host1 cannot reach the other hosts" in job.err
    assert_undisturbed(tmp_path)


def test_of_two_equal_hosts_the_younger_is_dropped_whichever_has_the_last_commit():
    coordinator = Coordinator(Bounds(2, 1, 2))
    for worker, host in enumerate(["older", "younger"]):
        coordinator.add(worker, host, 1)
    for worker in (0, 1):
        coordinator.answer(worker, "found")
    for worker, commit in (0, 4), (1, 5):
        coordinator.answer(worker, "join", 1, commit, [], False)
    assert coordinator.members == [1, 0]
    for worker, commit, other_rank in (0, 4, 0), (1, 5, 1):
        coordinator.answer(worker, "join", 2, commit, [other_rank], False)
    assert [drop.worker for drop in coordinator.tick()] == [1] and coordinator.members == [0]


def test_a_worker_that_hangs_in_its_exit_is_dropped_once_it_holds_up_another(monkeypatch):
    clock = SimpleNamespace(monotonic=itertools.count(step=0.5).__next__)
    monkeypatch.setattr("distopt.world.elastic.coordinator.time", clock)
    coordinator = Coordinator(Bounds(2, 1, 2), drop_seconds=1)
    for worker in (0, 1):
        coordinator.add(worker, "host", 2)
    for worker in (0, 1, 0):
        coordinator.answer(worker, "found")
    coordinator.excuse(1)
    for _ in range(100):
        coordinator.answer(0, "beat", 3)
        assert not coordinator.tick()
    coordinator.answer(0, "join", 1, 3, [], False)
    assert [drop.worker for drop in coordinator.tick()] == [1] and coordinator.members == [0]


def test_without_np_the_job_takes_all_slots(tmp_path):
    job = run(tmp_path, "--min-np 1 -H localhost:2", f"{OPENING}train(make_state(), 2)")
    assert job.status == 0 and [each["size"] for each in job.starts()] == [2, 2]


def test_a_rank_that_holds_up_the_next_generation_is_named(tmp_path):
    program = """if True:
        def at(place, step):
            if step == 2 and place == "after the commit":
                time.sleep(600 * (distopt.rank() == 1))
                die_once("kill", 2)

        train(make_state(), 9, at)
    """
    limits = {**QUICK, "DISTOPT_TIMEOUT_SECONDS": "8", "DISTOPT_STALL_WARNING_SECONDS": "1"}
    job = run(
        tmp_path, "-np 3 --min-np 1", OPENING + program, limits | {"DISTOPT_GRACE_SECONDS": "1"}
    )
    waited = r"rank 0 has waited (\d+) s for the workers \[1\]"
    assert job.status and 1 <= int(re.search(waited, job.err)[1]) < 8
    assert 8 <= int(re.search(f"StallError: {waited}", job.err)[1]) < 16


def test_a_newcomer_that_raises_does_not_fail_a_launch(tmp_path, monkeypatch):
    def work():
        from elastic.plain import make_state, train
        from elastic.support import die_once, once

        def at(_, step):
            if step == 3:
                die_once("kill", 1)
            if step == 6:
                wait_until(lambda: os.path.exists("once-raised"))
                time.sleep(0.3)

        if os.path.exists("once-kill"):
            raise MemoryError(once("raised"))
        return train(make_state(), 7, at)

    monkeypatch.chdir(tmp_path)
    assert distopt.launch(work, 2, min_np=1) == [7]


def test_launch_from_python(tmp_path, monkeypatch):
    def work():
        from elastic.plain import make_state, train
        from elastic.support import die_once

        steps = train(make_state(), 7, lambda _, step: step == 3 and die_once("kill", 0))
        return distopt.rank(), steps

    monkeypatch.chdir(tmp_path)
    assert distopt.launch(work, 2, min_np=2) == [(0, 7), (1, 7)]
    assert (tmp_path / "once-kill").exists()
    assert_undisturbed(tmp_path, 7)


@pytest.mark.full
def test_a_result_that_takes_several_heartbeats_to_send():
    def work():
        from distopt.world.elastic import seat

        seat._BEAT_SECONDS = 0.001
        distopt.init()
        return bytes(20_000_000)

    assert distopt.launch(work, 2, min_np=2) == [bytes(20_000_000)] * 2


@pytest.mark.full
def test_each_generation_writes_a_timeline_and_unknown_variables_are_named(tmp_path):
    program = """
        from elastic.plain import make_state, train
        from elastic.support import die_once

        train(make_state(), 7, lambda _, step: step == 3 and die_once("kill", 0))
    """
    job = run(
        tmp_path, "-np 2 --min-np 2", program, {"DISTOPT_TIMELINE": "t.json", "DISTOPT_X": "1"}
    )
    assert job.status == 0 and "have no effect: ['DISTOPT_X']" in job.err
    traces = sorted(tmp_path.glob("t*.json"))
    assert len(traces) >= 2 and traces[-1].name == "t.json"
    for trace in traces[-2:]:
        assert {event["pid"] for event in json.loads(trace.read_text())} == {0, 1}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-np 2 --min-np 3", "must lie from --min-np to --max-np"),
        ("-np 2 --reset-limit 3", "add --min-np"),
        ("-np 2 --min-np 1 --mpi", "an elastic job starts no mpirun"),
        ("-np 2 --min-np 1 --blacklist-cooldown-range 9 1", "the least and the most seconds"),
        ("-np 2 --host-discovery-script missing.sh", "cannot run 'missing.sh'"),
        ("-np 2 --host-discovery-script /bin/false", "the host discovery has failed"),
        ("-np 3 --min-np 1 -H localhost:2", "the hosts have 2 slots"),
    ],
)
def test_wrong_flags(flags, message):
    words = [*DISTOPTRUN, *flags.split(), "true"]
    outcome = subprocess.run(words, capture_output=True, text=True, timeout=60)
    assert outcome.returncode and message in outcome.stderr
