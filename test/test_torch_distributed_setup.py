"""How the torch.distributed transport chooses addresses, and orders CUDA's streams."""

import contextlib
from unittest import mock

import pytest
import torch

from distopt.torch.distributed import gpus
from distopt.torch.distributed.connecting import find_obstacle
from distopt.world import addresses

BRIDGE = "172.17.0.1/16"
GPU = "a GPU"


@pytest.mark.parametrize(
    ("interfaces", "expected"),
    [
        ([[BRIDGE, "10.0.0.1/24"], [BRIDGE, "10.0.0.2/24"]], ["10.0.0.1", "10.0.0.2"]),
        ([["192.0.2.1/24", "10.0.0.1/24"], ["10.0.0.2/24"]], ["10.0.0.1", "10.0.0.2"]),
        ([["10.0.1.1/24", BRIDGE], ["10.0.2.1/24", BRIDGE]], ["10.0.1.1", "10.0.2.1"]),
        ([[], ["10.0.0.2/32"]], ["first", "10.0.0.2"]),
    ],
    ids=["bridges", "head-node", "routed", "no-ipv4"],
)
def test_addresses_lead_to_the_other_host(interfaces, expected):
    assert addresses.choose(interfaces, ["first", "second"], hosts=2) == expected


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("", "eth1 eth10 ib0"),
        ("eth", "eth1 eth10"),
        ("=eth1,ib0", "eth1 ib0"),
        ("^eth", "ib0"),
        ("^=eth1", "eth10 ib0"),
    ],
)
def test_interfaces_in_nccls_notation(rule, expected):
    names = ["eth1", "eth10", "ib0"]
    assert [name for name in names if addresses.is_allowed(name, rule)] == expected.split()


def test_nccl_needs_a_gpu_for_each_rank():
    assert find_obstacle([True] * 3, ["a", "b", "c"]) is None
    assert find_obstacle([True] * 2, [None, None]) is None
    assert "ranks 0 and 2 share a GPU" in find_obstacle([True] * 3, ["a", "b", "a"])
    assert "rank 1 was built without NCCL" in find_obstacle([True, False], ["a", "b"])


@pytest.fixture
def steps():
    """Puts stand-ins for CUDA's streams in place, and lists what they are told."""
    steps = []

    class Stream:
        def __init__(self, device=GPU, priority=0, name="aside"):
            self.device, self.name = device, name

        def record_event(self):
            return f"{self.name} after {len(steps)} steps"

        def wait_event(self, event):
            steps.append(f"{self.name} waits for {event}")

        def wait_stream(self, other):
            self.wait_event(other.name)

    current = [Stream(name="caller")]

    @contextlib.contextmanager
    def stream(chosen):
        current.append(chosen)
        yield
        current.pop()

    stand_ins = {"Stream": Stream, "stream": stream, "current_stream": lambda gpu: current[-1]}
    with mock.patch.multiple(torch.cuda, set_device=steps.append, **stand_ins):
        yield steps


def on_gpu(name, steps):
    def record_stream(stream):
        steps.append(f"{stream.name} holds the {name}")

    return mock.Mock(is_cuda=True, device=GPU, record_stream=record_stream)


@pytest.mark.parametrize(
    ("waiter", "held"), [("caller", ["result"]), ("another", ["result", "input"])]
)
def test_streams_wait_for_each_other_and_the_host_for_none(steps, waiter, held):
    ordering = gpus.Ordering([GPU])
    with ordering.aside({}):
        steps.append(f"{torch.cuda.current_stream(GPU).name} transfers")
    streams = {"caller": torch.cuda.current_stream(GPU), "another": torch.cuda.Stream(name=waiter)}
    with torch.cuda.stream(streams[waiter]):
        ordering.hand_over([on_gpu("input", steps), torch.ones(1)], [on_gpu("result", steps)])
    assert steps == [
        GPU,
        "aside waits for caller after 0 steps",
        "aside transfers",
        f"{waiter} waits for aside after 3 steps",
        *(f"{waiter} holds the {name}" for name in held),
    ]


def test_gradients_of_another_stream_are_waited_for(steps):
    producers = gpus.Producers()
    producers.note(torch.ones(1))
    producers.note(on_gpu("weight", steps))
    producers.join()
    assert not steps
    with torch.cuda.stream(torch.cuda.Stream(name="a branch")):
        producers.note(on_gpu("bias", steps))
    producers.join()
    assert steps == ["caller waits for a branch"]
