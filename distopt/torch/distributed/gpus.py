"""What only CUDA tensors need: which GPU a rank has, and order between streams."""

import contextlib
import os
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from distopt.world.gpus import uuid_of

Streams = dict[torch.device, torch.cuda.Stream]


def identity(gpu: torch.device) -> str:
    """The same in all processes whose GPU is one to NCCL, which NCCL_HOSTID can tell apart."""
    # Before torch 2.5 only the driver knows the UUID.
    uuid = getattr(torch.cuda.get_device_properties(gpu), "uuid", None) or uuid_of(gpu.index)
    return f"{os.environ.get('NCCL_HOSTID', '')} {uuid}"


class Producers:
    """The streams on which autograd has made gradients. It joins them only when backward ends."""

    def __init__(self) -> None:
        self._streams: set[torch.cuda.Stream] = set()

    def note(self, param: Tensor) -> None:
        """Call it from the parameter's hook."""
        if param.is_cuda:
            self._streams.add(torch.cuda.current_stream(param.device))

    def join(self) -> None:
        """From here on, the calling thread's streams may read the gradients."""
        for stream in self._streams:
            if (current := torch.cuda.current_stream(stream.device)) != stream:
                current.wait_stream(stream)


class Ordering:
    """Puts a transfer after the work that made its tensors, and before the work that uses them.

    Only streams wait, never the host. Without GPUs it does nothing.
    """

    def __init__(self, gpus: Iterable[torch.device]) -> None:
        self._origins = {gpu: torch.cuda.current_stream(gpu) for gpu in gpus}
        self._events = {gpu: stream.record_event() for gpu, stream in self._origins.items()}

    @contextlib.contextmanager
    def aside(self, streams: Streams) -> Iterator[None]:
        """Inside, the work goes to `streams`, so that the caller's own can go on computing."""
        if self._events:
            # A new thread is on GPU 0, and going back there would make a context on it.
            torch.cuda.set_device(next(iter(self._events)))
        with contextlib.ExitStack() as stack:
            for gpu, event in self._events.items():
                if gpu not in streams:
                    streams[gpu] = torch.cuda.Stream(gpu, priority=-1)
                streams[gpu].wait_event(event)
                stack.enter_context(torch.cuda.stream(streams[gpu]))
            yield
        self._events = {gpu: streams[gpu].record_event() for gpu in self._events}

    def hand_over(self, given: Iterable[Tensor], allocated_aside: Iterable[Tensor]) -> None:
        """From here on, the calling thread's streams may use the tensors, and free them."""
        current = {gpu: torch.cuda.current_stream(gpu) for gpu in self._events}
        for gpu, event in self._events.items():
            current[gpu].wait_event(event)
        # Freed memory goes back to the stream that it came from, even if that has not waited.
        for tensor in (*allocated_aside, *(() if current == self._origins else given)):
            if tensor.is_cuda:
                tensor.record_stream(current[tensor.device])

    def is_done(self) -> bool:
        return all(event.query() for event in self._events.values())
