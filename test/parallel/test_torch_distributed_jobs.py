"""Jobs that use torch.distributed: its sockets, its neighbours, its faults, and exit."""

import re
import textwrap

import pytest

from hosts.namespaces import hosts_or_skip

_GLOO = {"DISTOPT_TRANSPORT": "torch"}
_OPENING = """
import contextlib, os, signal, sys, threading
from unittest import mock
import psutil, torch
import distopt.torch as dist
from distopt.torch.distributed.link import Link

def restart(**settings):
    dist.shutdown()
    os.environ.update(settings)
    dist.init()

def listening():
    sockets = psutil.Process().net_connections()
    return {each.laddr for each in sockets if each.status == "LISTEN"}

def total():
    return dist.allreduce(torch.ones(3), name="loss", op=dist.Sum).sum().item() / 3

dist.init()
rank = dist.rank()
"""


def script(body):
    return _OPENING + textwrap.dedent(body)


@pytest.mark.full
def test_beside_the_scripts_own_process_group_on_loopback_and_to_a_clean_exit(jobs, tmp_path):
    body = """
        import atexit
        import torch.distributed as theirs

        def theirs_works():
            value = torch.ones(1)
            theirs.all_reduce(value)
            return value.item() == 2

        before = listening()
        assert total() == 2 and not theirs.is_initialized() and "MASTER_ADDR" not in os.environ
        ours = listening() - before
        assert len(ours) == 2 - rank and {ip for ip, _ in ours} == {"127.0.0.1"}, ours

        theirs.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        assert theirs_works() and total() == 2
        engine = sys.modules["distopt.world.lifecycle"].current_world().engine
        dist.shutdown()
        engine.wait_until_closed()
        dist.init()
        assert not listening() & ours
        assert total() == 2 and theirs_works()
        theirs.destroy_process_group()
        assert total() == 2

        if (child := os.fork()) == 0:
            sys.exit(0)
        assert os.waitpid(child, 0)[1] == 0 and total() == 2

        dist.allreduce_async(torch.ones(1_000_000), name="everywhere")
        dist.allreduce_async(torch.ones(1), name=f"only on {rank}")
        atexit.register(lambda: print("at exit", total()))

        def close_late(link, close=Link.close):
            threading.Event().wait(0.5)
            close(link)
            open(f"closed on {rank}", "w").close()

        Link.close = close_late
        sys.modules["distopt.torch.distributed.channel"]._CLOSE_SECONDS = 0
    """
    outcome = jobs.run(script(body), env={**_GLOO, "GLOO_SOCKET_IFNAME": "lo"})
    assert (outcome.status, outcome.output) == (0, "at exit 2.0\n" * 2)
    assert len(list(tmp_path.glob("closed on *"))) == 2


def test_between_hosts_with_no_address_given(jobs):
    body = """
        del os.environ["GLOO_SOCKET_IFNAME"]
        values = torch.full((250_000,), float(rank))
        assert (dist.allreduce(values) == 0.5).all()
        print("gathered", dist.allgather(values[:1].half()).tolist())
    """
    with hosts_or_skip(2, bits_per_second=None) as hosts:
        outcome = jobs.run(script(body), launcher=hosts.launcher(jobs.launcher, [1, 1]), env=_GLOO)
        assert outcome.status == 0 and outcome.output.count("gathered [0.0, 1.0]") == 2
        assert all(1e6 < sent < 1.5e6 for sent in hosts.bytes_sent())


def test_a_host_sends_no_more_than_in_a_ring(jobs):
    body = """
        from hosts.namespaces import bytes_sent

        def measure(what, nbytes, run):
            run()
            dist.barrier()
            before = bytes_sent()
            dist.barrier()
            run()
            dist.barrier()
            if dist.local_rank() == 0:
                print(what, "sent", (bytes_sent() - before) / nbytes)

        values = torch.full((1 << 20,), 2.0 * rank)

        def mean(values, **details):
            assert (dist.allreduce(values, **details) == 3).all()

        measure("float32", 4 << 20, lambda: mean(values))
        measure("bfloat16", 2 << 20, lambda: mean(values.bfloat16()))
        measure("float16", 2 << 20, lambda: mean(values.half(), op=dist.Sum, prescale_factor=0.25))
        measure("compressed", 2 << 20, lambda: mean(values, compression=dist.Compression.fp16))

        params = torch.nn.ParameterList(torch.zeros(1 << 17).bfloat16() for _ in range(8))
        optimizer = dist.DistributedOptimizer(torch.optim.SGD(params, 1.0), params, shard=True)

        def step():
            optimizer.zero_grad()
            (sum(param.sum() for param in params) * 2 * rank).backward()
            optimizer.step()

        for _ in range(2):
            step()
        measure("sharded", 2 << 20, step)
        assert all((param == -12).all() for param in params)
    """
    with hosts_or_skip(2) as hosts:
        launcher = hosts.launcher(jobs.launcher, [2, 2])
        outcome = jobs.run(script(body), 4, launcher=launcher, env=_GLOO, timeout=120)
    shares = re.findall(r"(\w+) sent ([\d.]+)", outcome.output)
    assert outcome.status == 0 and len(shares) == 10
    ring, headers = 2 * 3 / 4, 1.03
    assert all(
        1 <= float(share) <= ring * (headers if "32" in what else 1) for what, share in shares
    )


@pytest.mark.full
def test_a_transfer_that_never_ends_has_a_deadline_by_default(jobs):
    """As on a GPU, the call returns before the transfer has ended."""
    body = """
        import functools
        from distopt.torch.distributed import channel, gpus
        from distopt.world import deadlines

        deadlines.limits_of = functools.partial(deadlines.limits_of, silence=2.0)  # for 600
        restart()
        channel._GRACE_SECONDS = 0.1
        gpus.Ordering.is_done = lambda _: False
        channel.Channel._carry = lambda _, transfer: transfer.gpus.append("a GPU")
        total()
        threading.Event().wait()
    """
    outcome = jobs.run(script(body), env={**_GLOO, "DISTOPT_GRACE_SECONDS": "0"})
    report = r"has waited 2.\d s for allreduce 'loss'.*data do not move.*GPU still waits"
    assert outcome.status != 0 and re.search(report, outcome.output)


def test_faults_in_mid_transfer_end_in_errors(jobs):
    body = """
        @contextlib.contextmanager
        def fault(what):
            pids = dist.allgather_object(os.getpid())
            assert total() == 2
            with mock.patch.object(Link, "sum", (lambda *_: what(pids)) if rank else Link.sum):
                try:
                    yield
                except (dist.DistoptError, KeyboardInterrupt) as error:
                    print(f"{what.__name__} on {rank}: {type(error).__name__} {error}")

        def memory(pids):
            raise MemoryError("no room for a bucket")

        def interrupt(pids):
            os.kill(pids[1], signal.SIGINT)
            threading.Event().wait()

        def stop(pids):
            os.kill(pids[1], signal.SIGSTOP)

        for what in (memory, interrupt):
            with fault(what):
                total()
            restart()
        dist.barrier()
        restart(DISTOPT_TIMEOUT_SECONDS="3")
        with fault(stop):
            handle = dist.allreduce_async(torch.ones(3), name="loss")
            while not dist.poll(handle):
                os.sched_yield()
            dist.synchronize(handle)
    """
    outcome = jobs.run(script(body), env={**_GLOO, "DISTOPT_GRACE_SECONDS": "0"})
    assert outcome.status != 0
    for expected in [
        r"memory on 0: DistoptError allreduce 'loss'.*rank 1 .*no room for a bucket",
        r"memory on 1: DistoptError allreduce 'loss'.*no room for a bucket",
        r"interrupt on 0: DistoptError allreduce 'loss'.*rank 1 .*interrupted",
        r"interrupt on 1: KeyboardInterrupt",
        r"stop on 0: StallError allreduce 'loss'.*Not answering.*rank 1 on",
    ]:
        assert re.search(expected, outcome.output), expected


def test_a_rank_that_is_killed_in_mid_transfer_ends_the_job(jobs, request):
    if not request.config.option.full:
        pytest.skip("runs with --full")
    body = """
        total()
        if rank:
            Link.sum = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        total()
        threading.Event().wait()
    """
    outcome = jobs.run(script(body), env={**_GLOO, "DISTOPT_GRACE_SECONDS": "0"})
    assert outcome.status != 0
    assert re.search("(?i)killed|signal 9|torch.distributed failed", outcome.output)
