"""Trains through seeded kills, stops, cut links, joins and departures. `make chaos` has many."""

import contextlib
import os
import random
import signal
import time
from collections import Counter

import psutil
import pytest

from commands import none_left_of
from elastic import plain, torch_training
from elastic.support import Job, list_hosts, write_script
from hosts.namespaces import hosts_or_skip

EVENTS = int(os.environ.get("CHAOS_EVENTS", 8))
SEED = int(os.environ.get("CHAOS_SEED", 0))
DROP_SECONDS = 3
_SAVING = "checkpoint='run', checkpoint_seconds=0.2"
_PROGRAMS = {
    plain: f"from elastic.plain import *\ntrain(make_state({_SAVING}), pause=0.005)",
    torch_training: "import time\nfrom elastic.torch_training import *\n"
    f"train(*make_state({_SAVING}), at=lambda place, _: time.sleep(0.05))",
}


class Chaos:
    """It spares one worker, in which any leak adds up."""

    def __init__(self, job, slots, hosts, seed):
        self.job, self.slots, self.hosts = job, slots, hosts
        self.random = random.Random(seed)
        self.ranks = job.of_size(sum(slots.values()))
        self.spared, self.counts = self.ranks[1]["pid"], Counter()

    def strike(self):
        events = [self.kill, self.kill, self.kill_twice, self.stop, self.resize]
        event = self.random.choice(events + [self.cut] * bool(self.hosts))
        time.sleep(self.random.uniform(0, 0.1))
        event()
        self.counts[event.__name__] += 1
        self.await_slots()

    def await_slots(self):
        is_full = lambda ranks: self.hosts_of(ranks) == Counter(self.slots)  # noqa: E731
        self.ranks = self.job.generation(is_full, self.ranks[0]["generation"])

    def hosts_of(self, ranks):
        return Counter(each["host"] if self.hosts else "localhost" for each in ranks)

    def victims(self):
        others = [each["pid"] for each in self.ranks if each["pid"] != self.spared]
        return self.random.sample(others, 2)

    def kill(self):
        os.kill(self.victims()[0], signal.SIGKILL)

    def kill_twice(self):
        """The second falls in the recovery from the first."""
        for victim in self.victims():
            os.kill(victim, signal.SIGKILL)
            time.sleep(self.random.uniform(0, 0.06))

    def stop(self):
        """It wakes at about the time at which it is dropped, or never."""
        victim = psutil.Process(self.victims()[0])
        victim.suspend()
        time.sleep(self.random.uniform(0.8, 1.2) * DROP_SECONDS)
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.random.random() < 0.5:
                victim.resume()
                time.sleep(0.2)
                victim.kill()

    def resize(self):
        last = list(self.slots)[-1]
        self.slots[last] += 1 if sum(self.slots.values()) == 3 else -1
        publish(self.job.folder, self.slots)

    def cut(self):
        self.hosts.cut(1)
        has_one_host = lambda ranks: list(self.hosts_of(ranks)) == ["host0"]  # noqa: E731
        self.ranks = self.job.generation(has_one_host, self.ranks[0]["generation"])
        self.hosts.mend(1)


def publish(folder, slots):
    list_hosts(folder, "".join(f"{host}:{count}\n" for host, count in slots.items()))


@pytest.mark.full
@pytest.mark.timeout(300 + 15 * EVENTS)
@pytest.mark.parametrize("host_count", [1, 2])
@pytest.mark.parametrize("training", _PROGRAMS, ids=["numpy", "torch"])
def test_chaos(tmp_path, training, host_count):
    slots = {"localhost": 3} if host_count == 1 else {"host0": 2, "host1": 1}
    write_script(tmp_path / "find.sh", "cat hosts")
    publish(tmp_path, slots)
    flags = "-np 3 --min-np 1 --max-np 4 --host-discovery-script find.sh"
    flags += " --blacklist-cooldown-range 0.2 0.5"
    env = {"DISTOPT_DROP_SECONDS": str(DROP_SECONDS)}
    with contextlib.ExitStack() as stack:
        hosts = stack.enter_context(hosts_or_skip(2)) if host_count == 2 else None
        where = ({**env, **hosts.environment()}, hosts.enter(0)) if hosts else (env,)
        job = stack.enter_context(Job(tmp_path, flags, _PROGRAMS[training], *where))
        chaos = Chaos(job, slots, hosts, f"{SEED} {training.__name__} {host_count}")
        launcher = psutil.Process(job.process.pid)
        launchers_descriptors = launcher.num_fds()
        # A worker takes ten times as long to start with PyTorch.
        for _ in range(EVENTS if training is plain else EVENTS // 4):
            chaos.strike()
        assert launcher.num_fds() <= launchers_descriptors + 12
        with none_left_of(job.process):
            assert job.finish() == 0
    training.assert_undisturbed(tmp_path)
    assert "damaged" not in job.err and "Traceback" not in job.err

    notes = [each for each in job.starts() if each["pid"] == chaos.spared and each["size"] > 2]
    early, late = notes[1 : 1 + len(notes) // 2], notes[len(notes) // 2 :]
    print(f"{dict(chaos.counts)}, in {notes[-1]['generation']} generations")
    for name, slack in ("descriptors", 6), ("threads", 2), ("resident", 24 << 20):
        print(name, "early", max(n[name] for n in early), "late", max(n[name] for n in late))
        assert min(each[name] for each in late) <= max(each[name] for each in early) + slack
