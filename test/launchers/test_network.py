"""The ZeroMQ network: whom it admits, and how it notices a lost rank."""

import contextlib
import hmac
import json
import os
import random
import re
import socket
import struct
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import zmq

from commands import DISTOPTRUN, Command, assert_no_new_segment, none_left_of, run, wait_until
from distopt.world.settings import read_settings
from distopt.world.stores.rendezvous import Client, Server
from distopt.world.zeromq import mesh
from harness.launchers import NO_MPI
from hosts.namespaces import hosts_or_skip
from launchers.support import PLAIN, SUM, free_port, variables

_SECRET = "what only the ranks know"


@contextlib.contextmanager
def pair_of_meshes(encrypts):
    """Two ranks in this process, as if on two hosts. Gives their channels, and rank 0's address."""
    table, barrier = [None, None], Barrier(2, timeout=30)
    settings = read_settings({"DISTOPT_SECRET": _SECRET, "DISTOPT_ENCRYPT": str(int(encrypts))})

    def connect(rank):
        def allgather(own):
            if isinstance(own, dict):
                own |= {"host": rank, "interfaces": [], "name": "127.0.0.1", "salt": "salt"}
            table[rank] = own
            barrier.wait()
            values = list(table)
            barrier.wait()
            return values

        return mesh.connect(allgather, rank, settings)[0]

    with ThreadPoolExecutor(2) as pool:
        meshes = list(pool.map(connect, (0, 1)))
    channels = [each.channel(1, [0, 1]) for each in meshes]
    yield channels, meshes[0].address
    for channel in channels:
        channel.finish(False)


def envelope(channel, tag, sender):
    return struct.pack("Qii", channel, tag, sender)


def send_garbage(address):
    host, port = address.removeprefix("tcp://").split(":")
    greeting = b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"PLAIN".ljust(52, b"\0")
    forged = envelope(1, 5, 1) + b"forged"
    for data in [
        b"",
        b"GET / HTTP/1.1\r\n\r\n",
        random.Random(0).randbytes(100_000),
        greeting + b"\x06" + struct.pack(">Q", 1 << 60),
        # The first two versions of ZeroMQ's protocol have no authentication.
        b"\x01\x00" + bytes([len(forged) + 1, 0]) + forged,
        b"\xff" + bytes(8) + b"\x7f\x01\x05\x00\x00" + bytes([0, len(forged)]) + forged,
    ]:
        with socket.create_connection((host, int(port))) as line, contextlib.suppress(OSError):
            line.sendall(data)


@contextlib.contextmanager
def dealers(address, *all_options):
    with contextlib.ExitStack() as cleanup:
        context = zmq.Context()
        cleanup.callback(context.destroy, linger=0)
        made = [context.socket(zmq.DEALER) for _ in all_options]
        for dealer, options in zip(made, all_options, strict=True):
            for option, value in options:
                dealer.set(option, value)
            dealer.connect(address)
        yield made


def curve_client(server, own):
    keys = (zmq.CURVE_SERVERKEY, zmq.CURVE_PUBLICKEY, zmq.CURVE_SECRETKEY)
    return list(zip(keys, (server, *own), strict=True))


@pytest.mark.parametrize("encrypts", [False, True])
def test_strangers_and_garbage_do_not_reach_a_rank(encrypts):
    key = hmac.digest(_SECRET.encode(), b"salt", "sha256")
    keys, others = mesh.curve_keys(key), zmq.curve_keypair()

    def plain(password):
        return [(zmq.PLAIN_USERNAME, b"distopt"), (zmq.PLAIN_PASSWORD, password)]

    right, other_way = (curve_client(keys[0], keys), plain(key))[:: 1 if encrypts else -1]
    wrong = [[], plain(b"guess"), curve_client(others[0], others), curve_client(keys[0], others)]
    with pair_of_meshes(encrypts) as ((first, second), address):
        send_garbage(address)
        with dealers(address, right, right, other_way, *wrong) as (insider, bloated, *strangers):
            for stranger in strangers:
                with contextlib.suppress(zmq.Again):
                    stranger.send(envelope(1, 5, 1) + b"forged", zmq.DONTWAIT)
            bloated.send_multipart([envelope(1, 5, 1), bytes(mesh.LARGEST_MESSAGE_BYTES + 1)])
            for malformed in (b"", b"short", envelope(1, 5, 2), envelope(0, 2, 1) + b"\xff" * 4):
                insider.send(malformed)
            # Which shows that the forged ones would have passed for a rank's.
            insider.send(envelope(1, 6, 1) + b"admitted")
            assert first.take(1, 6, 30) == b"admitted"
            assert first.take(1, 5, 0.5) is None
        second.post(b"real", 0, 5)
        assert first.take(1, 5, 30) == b"real" and first.lost() is second.lost() is None


def test_of_random_frames_a_rank_gets_exactly_the_well_formed():
    generator, expected = random.Random(0), []
    key = hmac.digest(_SECRET.encode(), b"salt", "sha256")
    password = [(zmq.PLAIN_USERNAME, b"distopt"), (zmq.PLAIN_PASSWORD, key)]
    with pair_of_meshes(False) as ((first, _), address), dealers(address, password) as [insider]:
        for _ in range(900):
            channel, sender = (
                generator.choice([1, 1, 7]),
                generator.choice([1, 1, -1, 2, 2**31 - 1]),
            )
            head, body = envelope(channel, 5, sender), generator.randbytes(generator.randrange(40))
            cut = generator.randrange(len(head))
            forms = [[head + body], [head, body], [head[:cut]], [head[:cut], head[cut:] + body]]
            insider.send_multipart(forms[form := generator.randrange(len(forms))])
            expected += [body] * (channel == sender == 1 and form < 2)
        insider.send(envelope(1, 5, 1) + b"the last")
        assert [first.take(1, 5, 30) for _ in expected] == expected and len(expected) > 50
        assert first.take(1, 5, 30) == b"the last"


def test_random_offers_do_not_disturb_the_rendezvous():
    generator, address = random.Random(0), f"tcp://127.0.0.1:{free_port()}"
    keys, fields = mesh.curve_keys(b"secret"), [None, -1, 0, 2, 2**70, 0.5, "1", [], {"a": 1}]
    with contextlib.ExitStack() as cleanup:
        server, client = Server(address, 2, b"secret"), Client(address, 1, 2, b"secret")
        for store, value in (server, "first"), (client, "second"):
            cleanup.callback(store.close)
            store.offer(value)
        with dealers(address, *[curve_client(keys[0], keys)] * 2) as (insider, bloated):
            bloated.send(json.dumps([1, 1, 2, "x" * (64 << 10)]).encode())
            for _ in range(500):
                offer = [1, generator.choice(fields), 2, *generator.choices(fields, k=2)]
                text = json.dumps(offer[: generator.randrange(6)]).encode()
                insider.send(text[: generator.choice([None, generator.randrange(len(text))])])
            assert server.collect(0.5) is None
        assert client.collect(0) is None
        assert server.collect(30) == client.collect(30) == ["first", "second"]


def test_strangers_and_garbage_do_not_reach_the_rendezvous():
    address = f"tcp://127.0.0.1:{free_port()}"
    with contextlib.ExitStack() as cleanup:
        server, stranger, client = stores = [
            Server(address, 2, b"secret"),
            Client(address, 1, 2, b"guess"),
            Client(address, 1, 2, b"secret"),
        ]
        for store, value in zip(stores, ["first", "forged", "second"], strict=True):
            cleanup.callback(store.close)
            store.offer(value)
        send_garbage(address)
        keys = mesh.curve_keys(b"secret")
        with dealers(address, curve_client(keys[0], keys)) as [insider]:
            for malformed in (
                b"\xff",
                b"[1]",
                b"7",
                b"[" * 50_000,
                json.dumps([1, 9, 2, 0]).encode(),
            ):
                insider.send(malformed)
            assert stranger.collect(0.2) is server.collect(0.3) is None
        assert client.collect(0) is None
        assert server.collect(30) == client.collect(30) == ["first", "second"]


@pytest.mark.parametrize("encrypts", ["0", "1"])
def test_what_crosses_the_link(jobs, encrypts):
    """Rank 1 listens in on its own host's link."""
    program = f"""
        import socket, numpy as np, distopt
        tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
        tap.bind(("eth0", 0))
        tap.setblocking(False)
        distopt.init()
        assert distopt.allgather_object("the gradients") == ["the gradients"] * 2
        seen = b""
        try:
            while True:
                seen += tap.recv(1 << 16)
        except BlockingIOError:
            print("seen", b"the gradients" in seen, {_SECRET.encode()} in seen)
    """
    env = {"DISTOPT_ENCRYPT": encrypts, "DISTOPT_SECRET": _SECRET}
    with hosts_or_skip(2) as hosts:
        outcome = jobs.run(program, launcher=hosts.launcher(NO_MPI, [1, 1]), env=env)
    assert (outcome.status, outcome.output) == (0, f"seen {encrypts == '0'} False\n" * 2)


def test_one_host_has_no_port_and_no_command_line_has_the_secret(jobs):
    program = """
        import os, psutil, distopt
        distopt.init()
        family = [psutil.Process(), *psutil.Process().parents()[:2]]
        assert len(secret := os.environ["DISTOPT_SECRET"]) == 64
        for each in family:
            assert not each.net_connections("inet") and secret not in str(each.cmdline())
    """
    assert jobs.run(program, launcher=NO_MPI).status == 0


@pytest.mark.parametrize("name", ["DISTOPT_SECRET", "DISTOPT_ENCRYPT"])
def test_ranks_with_different_settings(jobs, name):
    program = f"import os; os.environ[{name!r}] = os.environ['HOROVOD_RANK']; {SUM}"
    outcome = jobs.run(program, launcher=NO_MPI)
    assert outcome.status == 1 and f"DistoptError: Rank 1 has another {name}" in outcome.output


@pytest.mark.mpi
def test_mpirun_with_zeromq_as_its_network(jobs):
    program = """
        import numpy as np, distopt
        from distopt.world.lifecycle import current_world
        distopt.init()
        pair = distopt.add_process_set([0, 2])
        total = distopt.allreduce(np.ones(300_000), op=distopt.Sum)[-1]
        assert not pair.included() or distopt.allreduce(7, process_set=pair) == 7
        print(current_world().transport, total)
    """
    outcome = jobs.run(program, 3, env={"DISTOPT_ENCRYPT": "1", "DISTOPT_TRANSPORT": "mpi"})
    assert (
        outcome.status == 0 and outcome.output.count("zeromq") == outcome.output.count("3.0") == 3
    )


def test_with_no_launcher_all_name_a_killed_rank_whose_worker_lives_on(jobs, tmp_path):
    program = """
        import os, signal, time, distopt
        distopt.init()
        distopt.barrier()
        if distopt.rank() == 1:
            time.sleep(0.2)
            if not os.fork():
                while not os.path.exists("over"):
                    time.sleep(0.05)
                os._exit(0)
            os.kill(os.getpid(), signal.SIGKILL)
        distopt.allreduce(1, name="loss")
    """
    port = free_port()
    ranks = [jobs.start(program, None, env=variables(r, 4, port), launcher=PLAIN) for r in range(4)]
    try:
        outcomes = [jobs.finish(ranks[rank], 25) for rank in (0, 2, 3)]
    finally:
        (tmp_path / "over").touch()
    for outcome in outcomes:
        assert outcome.status == 1
        assert re.search(r"allreduce 'loss' failed: .*rank 1 on \S+ has vanished", outcome.output)


@pytest.mark.parametrize(
    ("fault", "status", "cause"),
    [
        ("1 / 0", 1, "raised ZeroDivisionError: division by zero"),
        ("os.kill(os.getpid(), 9)", 137, r"was killed by signal 9 \(Killed\)"),
        ("exit(3)", 3, "exited with status 3"),
    ],
)
def test_the_first_cause_is_printed_last(tmp_path, fault, status, cause):
    program = f"""if True:
        import os, distopt
        distopt.init()
        distopt.barrier()  # all are through init()
        distopt.rank() == 2 and {fault}
        distopt.barrier()
    """
    job = run([*DISTOPTRUN, "--gloo", "-np", 3, sys.executable, "-c", program], tmp_path, {})
    assert job.status == status and job.err.count("Error: barrier ") == 2
    assert re.search(rf"\ndistoptrun: the first failure: rank 2 on \S+ {cause}\.\n\Z", job.err)


def test_a_killed_launcher_leaves_nothing_on_any_host(tmp_path):
    program = """if True:
        import signal, subprocess, time, distopt
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        distopt.init()
        subprocess.Popen(["sleep", "600"])
        print("ready")
        time.sleep(600)
    """
    with hosts_or_skip(2) as hosts:
        wrapper = ["sh", "-c", 'timeout 600 "$@"; echo over', "-"]  # in a process group of its own
        flags = ["--gloo", "-H", "host0:2,host1:2", *wrapper, sys.executable, "-c", program]
        with Command([*hosts.enter(0), *DISTOPTRUN, *flags], tmp_path, hosts.environment()) as job:
            wait_until(lambda: job.out.count("ready") == 4, lambda: job.err)
            with none_left_of(job.process):
                job.process.kill()
        assert_no_new_segment(list(map(hosts.shared_memory, (0, 1))), set())


def test_a_slow_reader_gets_all_the_output_of_a_job_that_succeeds():
    program = "import distopt; distopt.init(); [print('x' * 1000) for _ in range(220)]"
    words = [*DISTOPTRUN, "--gloo", "-np", "2", sys.executable, "-c", program]
    with subprocess.Popen(words, stdout=subprocess.PIPE) as job:
        time.sleep(2)
        assert len(job.communicate(timeout=60)[0].splitlines()) == 440 and job.returncode == 0


def test_a_second_process_cannot_take_a_ranks_place(tmp_path):
    program = """if True:
        import os, subprocess, sys, distopt
        before = dict(os.environ)
        distopt.init()
        subprocess.run([sys.executable, "-c", "import distopt; distopt.init()"], env=before)
    """
    job = run([*DISTOPTRUN, "--gloo", "-np", 2, sys.executable, "-c", program], tmp_path, {})
    assert job.status == 0 and job.err.count("Another process has joined as rank") == 2


def test_rank_0_reads_the_launchers_input():
    words = [*DISTOPTRUN, "--gloo", "-np", "2", "sh", "-c", 'echo "got $(cat)"']
    output = subprocess.run(words, input=b"text", capture_output=True, timeout=60).stdout
    assert sorted(output.splitlines()) == [b"[0]<stdout>:got text", b"[1]<stdout>:got "]


@pytest.mark.full
def test_over_a_real_ssh(tmp_path):
    if not os.path.exists("/usr/sbin/sshd"):
        pytest.skip("needs openssh-server")
    for name in ("host key", "my key"):
        keygen = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / name]
        subprocess.run(keygen, check=True)
    (tmp_path / "known").write_text(f"[host1]:2222 {(tmp_path / 'host key.pub').read_text()}")
    (tmp_path / "ssh").write_text(
        f'#!/bin/sh\nexec /usr/bin/ssh -F none -o UserKnownHostsFile={tmp_path}/known "$@"\n'
    )
    (tmp_path / "ssh").chmod(0o755)
    options = {
        "AuthorizedKeysFile": f'"{tmp_path}/my key.pub"',
        "StrictModes": "no",
        "PidFile": "none",
    }
    sshd = ["/usr/sbin/sshd", "-De", "-f", "/dev/null", "-p", 2222, "-h", tmp_path / "host key"]
    sshd += [f"-o{name}={value}" for name, value in options.items()]
    own_run = ["sh", "-c", 'mount -t tmpfs tmpfs /run && mkdir /run/sshd && exec "$@"', "sh"]
    program = f"{SUM}; import time; time.sleep(600)"
    with (
        hosts_or_skip(2) as hosts,
        Command([*hosts.enter(1), *own_run, *sshd], tmp_path, {}) as server,
    ):
        wait_until(lambda: "listening" in server.err, lambda: server.err)
        flags = ["--gloo", "-H", "host0,host1:2", "-p", 2222, "-i", "my key"]
        words = [*hosts.enter(0), *DISTOPTRUN, *flags, sys.executable, "-c", program]
        with Command(words, tmp_path, {"PATH": f"{tmp_path}:{os.environ['PATH']}"}) as job:
            wait_until(lambda: job.out.count("sum 3") == 3, lambda: job.err)
            with none_left_of(server.process), none_left_of(job.process):
                job.process.kill()
