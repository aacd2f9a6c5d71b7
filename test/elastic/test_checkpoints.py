"""Durable checkpoints: a script resumes by itself, and no fault spoils the last whole one."""

import json
import math
import os
import random
import shutil
import signal
from collections import Counter, OrderedDict
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

import distopt
from commands import wait_until
from distopt.elastic import checkpoints, encoding
from elastic import plain
from elastic.support import QUICK, Job, run
from elastic.test_faults import OPENING
from harness.launchers import MPICH
from hosts.namespaces import hosts_or_skip


def saving(options="", call="pause=0.005"):
    return f"{OPENING}train(make_state(checkpoint='run', {options}), {call})"


def saved(folder):
    return sorted((folder / "run").glob("commit-*"))


@pytest.fixture
def alone(tmp_path, monkeypatch):
    """A job of one, in this process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    yield
    distopt.shutdown()


def train_alone(steps, **options):
    pause_for_the_writer = lambda *_: wait_until(lambda: not state._saver.is_busy)  # noqa: E731
    state = plain.make_state(checkpoint="run", checkpoint_seconds=0, **options)
    plain.train(state, steps, pause_for_the_writer)
    return state


def test_sigterm_saves_and_any_launcher_resumes_at_any_size(tmp_path):
    ways = [
        ({"launcher": MPICH.command}, "-n 3", 3, "a rank"),
        ({}, "-np 2 --gloo", 2, "the launcher"),
        ({}, "-np 4 --min-np 4", 4, "the launcher"),
    ]
    step = 0
    for options, flags, size, target in ways:
        with Job(tmp_path, flags, saving(), **options) as job:
            ranks = job.of_size(size)
            os.kill(ranks[1]["pid"] if target == "a rank" else job.process.pid, signal.SIGTERM)
            assert job.status == 143 and "after SIGTERM, the state is saved" in job.err
        assert ranks[0]["step"] == step
        step = int(saved(tmp_path)[-1].name.removeprefix("commit-"))
    job = run(tmp_path, "-np 1 --gloo", saving(call=step + 7))
    assert job.status == 0 and job.starts()[0]["step"] == step
    plain.assert_undisturbed(tmp_path, step + 7)
    assert [each.name for each in (tmp_path / "run").iterdir() if each.name[0] == "."] == []


def test_in_an_elastic_job_only_the_rank_that_got_sigterm_leaves(tmp_path):
    with Job(tmp_path, "-np 3 --min-np 2", saving()) as job:
        os.kill(job.of_size(3)[0]["pid"], signal.SIGTERM)
        job.of_size(3, after=1)
        assert saved(tmp_path) and job.finish() == 0 and "has left after SIGTERM" in job.err
    plain.assert_undisturbed(tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("flags", ["-np 2 --mpi", "-np 2 --min-np 2"])
def test_sigterm_saves_although_it_makes_the_script_raise(tmp_path, flags):
    """As when it ends a loader's workers."""
    program = """if True:
        is_first = not os.path.exists("starts")

        def at(place, step):
            if is_first and (place, step) == ("before the exchange", 5):
                signal.raise_signal(signal.SIGTERM)
                1 / (1 - distopt.rank())

        train(make_state(checkpoint="run"), 8, at)
    """
    job = run(tmp_path, flags, OPENING + program)
    assert saved(tmp_path)[0].name == "commit-000000005"
    assert job.status == (143 if "--mpi" in flags else 0)


def test_sigterm_after_the_last_commit_and_in_a_forked_child(tmp_path):
    program = """if True:
        import multiprocessing

        @distopt.elastic.run
        def work(state):
            forking = multiprocessing.get_context("fork")
            has_begun = forking.Event()  # Python forgets a signal that comes sooner
            child = forking.Process(target=lambda: (has_begun.set(), time.sleep(60)))
            child.start()
            has_begun.wait()
            child.terminate()
            child.join()
            state.step = child.exitcode
            distopt.rank() == 1 and signal.raise_signal(signal.SIGTERM)

        work(make_state(checkpoint="run"))
        print("went on")
    """
    job = run(tmp_path, "-np 2 --gloo", OPENING + program)
    assert job.status == 143 and "went on" not in job.out
    assert checkpoints.read_latest(tmp_path / "run").tree["values"]["step"] == -signal.SIGTERM


def test_a_finished_job_does_not_repeat_an_epoch(alone):
    @distopt.elastic.run
    def work(state):
        for state.step in range(state.step, 2):  # noqa: B020
            state.sampler.set_epoch(state.step)
            list(state.sampler.steps())

    work(plain.make_state(checkpoint="run"))
    with pytest.raises(distopt.DistoptError, match="restored after epoch 1"):
        work(plain.make_state(checkpoint="run"))


@pytest.mark.full
def test_a_kill_at_any_moment_of_a_save_leaves_a_whole_checkpoint(tmp_path):
    """The whole job dies at its n-th call to the file system, and is started again."""
    program = """if True:
        state = make_state(checkpoint="run", checkpoint_seconds=0, keep_checkpoints=1)
        left = int(os.environ["CALLS"])

        def watch(event, arguments):
            global left
            is_ours = event == "open" or event.startswith("os.")
            if is_ours and threading.current_thread().name == "distopt-checkpoint":
                left -= 1
                if left == 0 and distopt.rank() == 0:
                    os.kill(os.getpid(), 9)

        import threading
        sys.addaudithook(watch)
        train(state, pause=0.002)
    """
    calls = random.Random(0).sample(range(1, 36), 8)
    for count in [30, *calls]:
        job = run(tmp_path, "-np 2 --gloo", OPENING + program, {"CALLS": str(count), **QUICK})
        assert job.status == 137 and "damaged" not in job.err
        assert not checkpoints.read_latest(tmp_path / "run").damaged
    with Job(tmp_path, "-np 3 --gloo", saving()) as job:
        assert job.finish() == 0 and job.starts()[0]["step"] > 0
    plain.assert_undisturbed(tmp_path)


def test_when_all_ranks_are_lost_new_ones_resume(tmp_path):
    with Job(tmp_path, "-np 2 --min-np 2", saving("checkpoint_seconds=0.05")) as job:
        ranks = job.of_size(2)
        wait_until(lambda: saved(tmp_path))
        for each in ranks:
            os.kill(each["pid"], signal.SIGKILL)
        assert job.of_size(2, after=1)[0]["step"] > 0 and job.finish() == 0
    plain.assert_undisturbed(tmp_path)


@pytest.mark.full
def test_a_full_disk_and_a_folder_that_hosts_do_not_share(tmp_path):
    program = saving("checkpoint_seconds=0.05, ballast=np.ones(20_000)").replace("'run'", "FOLDER")
    program = f"FOLDER = '/dev/shm/run'\n{program}"
    with hosts_or_skip(2) as hosts:
        env, on_host, disk = hosts.environment(), hosts.enter(0), hosts.shared_memory(0)
        job = run(tmp_path, "--gloo -H host0,host1", program, env, prefix=on_host)
        assert job.status == 1 and "a folder that all hosts share" in job.err
        mount = ["sh", "-c", 'mount -o remount,size=2m /dev/shm && exec "$@"', "-"]
        env["DISTOPT_TRANSPORT"] = "mpi"
        with Job(tmp_path, "--gloo -np 2", program, env, [*on_host, *mount]) as job:
            wait_until(lambda: saved(disk))
            with open(disk / "filler", "wb", 0) as filler:
                while "cannot write a checkpoint" not in job.err:
                    with pytest.raises(OSError, match="No space"):
                        while True:
                            filler.write(bytes(4096))
            assert job.finish() == 1 and "No space left" in job.err.splitlines()[-1]
        assert not checkpoints.read_latest(disk / "run").damaged


def test_a_rank_of_an_earlier_generation_cannot_publish(tmp_path):
    old = checkpoints.begin_staging(tmp_path)
    checkpoints.write_part(old / "1", 0, 7, {})
    checkpoints.begin_staging(tmp_path)
    with pytest.raises(FileNotFoundError):
        checkpoints.publish(old / "1", tmp_path, 7, 1)
    with pytest.raises(FileNotFoundError):
        checkpoints.write_part(old / "2", 0, 8, {})
    assert not list(tmp_path.glob("commit-*"))


def flip(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 4
    path.write_bytes(content)


_DAMAGE = {
    "a flipped bit": lambda part, manifest: flip(part, -3),
    "a short part": lambda part, manifest: os.truncate(part, part.stat().st_size - 1),
    "no part": lambda part, manifest: part.unlink(),
    "an older part": lambda part, _: part.write_bytes((saved(Path())[0] / part.name).read_bytes()),
    "no manifest": lambda part, manifest: manifest.unlink(),
    "an empty manifest": lambda part, manifest: manifest.write_text(""),
    "a deep manifest": lambda part, manifest: manifest.write_text("[" * 100_000),
    "another step": lambda _, m: m.write_text(m.read_text().replace('"step", 6', '"step", 7')),
}


@pytest.mark.parametrize("damage", _DAMAGE)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(alone, tmp_path, caplog, damage):
    train_alone(6)
    names = [each.name for each in saved(tmp_path)]
    assert names == ["commit-000000005", "commit-000000006", "commit-000000007"]
    last = saved(tmp_path)[-1]
    _DAMAGE[damage](last / "part-00000.safetensors", last / "manifest.json")
    distopt.base.log.logger.addHandler(caplog.handler)
    train_alone(11)
    distopt.base.log.logger.removeHandler(caplog.handler)
    assert f"{str(last)!r} is damaged" in caplog.text and "from the checkpoint" in caplog.text
    assert len(list(tmp_path.glob("run/damaged-commit-000000007-*"))) == 1
    plain.assert_undisturbed(tmp_path, 11)


def test_no_changed_byte_is_loaded(alone, tmp_path):
    train_alone(1, keep_checkpoints=1)
    whole, generator = checkpoints.read_latest(tmp_path / "run"), random.Random(1)
    for path in whole.path.iterdir():
        for position in generator.sample(range(path.stat().st_size), 150):
            flip(path, position)
            try:
                found = checkpoints.read_latest(tmp_path / "run")
            except distopt.DistoptError as error:
                assert "Every checkpoint" in str(error) or "has format" in str(error)
            else:
                assert (found.tree, found.forms) == (whole.tree, whole.forms)
                assert all(map(np.array_equal, found.data, whole.data))
            flip(path, position)


def test_a_manifest_past_its_limit_is_not_read(alone, tmp_path, caplog):
    train_alone(2)
    os.truncate(saved(tmp_path)[-1] / "manifest.json", checkpoints.LARGEST_MANIFEST_BYTES + 1)
    distopt.base.log.logger.addHandler(caplog.handler)
    found = checkpoints.read_latest(tmp_path / "run")
    distopt.base.log.logger.removeHandler(caplog.handler)
    assert found.path == saved(tmp_path)[-2] and "over 100 MiB" in caplog.text


def random_value(generator, depth, is_key=False):
    leaves = [None, True, -(2**70), 0.1, -0.0, math.inf, "é\0\udc80", b"\xff", np.float16(0.1)]
    if not depth or generator.random() < 0.3:
        return generator.choice(leaves)
    kind = generator.choice([tuple, frozenset] + [list, set, dict, OrderedDict] * (not is_key))
    are_keys = is_key or kind not in (tuple, list)
    items = [random_value(generator, depth - 1, are_keys) for _ in range(generator.randrange(4))]
    if issubclass(kind, dict):
        return kind((key, random_value(generator, depth - 1)) for key in items)
    return kind(items)


def typed(value):
    if isinstance(value, dict):
        return type(value), [(typed(key), typed(each)) for key, each in value.items()]
    if isinstance(value, list | tuple | set | frozenset):
        items = list(map(typed, value))
        return type(value), items if isinstance(value, list | tuple) else sorted(items, key=repr)
    return type(value), repr(value)


def test_any_nest_of_plain_values_comes_back_with_its_types():
    generator = random.Random(0)
    for _ in range(500):
        value = random_value(generator, 4)
        text = json.dumps(encoding.encode(value), allow_nan=False)
        assert typed(encoding.decode(json.loads(text))) == typed(value)


def test_what_is_refused_loads_nothing(alone, tmp_path):
    train_alone(3)
    before = sorted(tmp_path.glob("run/commit-*/*"))
    other = plain.make_state(checkpoint="run")
    other.path = np.zeros(9)
    with pytest.raises(distopt.DistoptError, match=r"another model.*'path' is an array of shape"):
        plain.train(other, 5)
    manifest = saved(tmp_path)[-1] / "manifest.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "format": 2}))
    with pytest.raises(distopt.DistoptError, match=r"has format 2.*Upgrade"):
        plain.train(same := plain.make_state(checkpoint="run"), 5)
    assert other.step == same.step == 0 and not other.weights.any()
    assert sorted(tmp_path.glob("run/commit-*/*")) == before
    with pytest.raises(TypeError, match="a Random at /values/generator"):
        plain.train(plain.make_state(checkpoint="run", generator=random.Random()), 5)
    with pytest.raises(distopt.DistoptError, match="cannot be used for checkpoints"):
        plain.train(plain.make_state(checkpoint="result.npz"), 5)


def test_values_come_back_with_their_types(alone):
    def values():
        return {
            "plain": [None, True, 2**80, -0.0, math.inf, "é\0\udc80", b"\xff", np.float32(0.1)],
            "nested": {(1, 2): {3}, 4: Counter(a=2), "tuple": OrderedDict(b=frozenset([()]))},
            "arrays": [np.ones((0, 2)), np.array(1j), np.eye(2, dtype=ml_dtypes.bfloat16).T],
        }

    distopt.init()
    keep = distopt.elastic.run(lambda state: vars(state).update(values()))
    keep(distopt.elastic.ObjectState(checkpoint="run", **dict.fromkeys(values())))
    state = distopt.elastic.ObjectState(checkpoint="run", **dict.fromkeys(values()))
    distopt.elastic.run(lambda state: None)(state)
    assert repr({name: getattr(state, name) for name in values()}) == repr(values())
    with pytest.raises(KeyError):
        encoding.decode({"eval": "1"})


def test_export(alone, tmp_path):
    with pytest.raises(distopt.DistoptError, match="holds no checkpoint"):
        distopt.elastic.export_weights("run", "out")
    state = train_alone(3)
    with pytest.raises(distopt.DistoptError, match="no weights called 'model'"):
        distopt.elastic.export_weights("run", "out")
    distopt.elastic.export_weights("run", "out", name="weights")
    assert np.array_equal(load_file("out")["weights"], state.weights)


def test_a_checkpoint_of_format_1_resumes(alone, tmp_path):
    """Two ranks wrote it, in the middle of the second epoch."""
    shutil.copytree(Path(__file__).parents[1] / "data/checkpoint-1", "run")
    train_alone(9)
    assert json.loads((tmp_path / "starts").read_text())["step"] == 6
    plain.assert_undisturbed(tmp_path, 9)
