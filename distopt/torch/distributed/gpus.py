"""What only CUDA tensors need: a device for each rank, and order between streams."""

import contextlib
import os
import socket
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from distopt.world.topology import Place

Streams = dict[torch.device, torch.cuda.Stream]


def select_device(place: Place) -> None:
    """Makes the local rank's GPU the current one, unless the script has used CUDA already."""
    if place.local_rank == 0 or torch.cuda.is_initialized():
        return
    # Unlike is_available(), device_count() does not start CUDA.
    if index := place.local_rank % max(torch.cuda.device_count(), 1):
        torch.cuda.set_device(index)


def identity(gpu: torch.device) -> str:
    """The same in all processes that use this GPU, whatever CUDA_VISIBLE_DEVICES they have."""
    properties = torch.cuda.get_device_properties(gpu)
    # Before torch 2.5 there is no UUID.
    return str(getattr(properties, "uuid", "")) or _identity_by_index(gpu)


def _identity_by_index(gpu: torch.device) -> str:
    return f"{socket.gethostname()} {os.environ.get('CUDA_VISIBLE_DEVICES')} {gpu.index}"


class Ordering:
    """Puts a transfer after the work that made its tensors, and before the work that uses them.

    Only streams wait, never the host. Without GPUs it does nothing.
    """

    def __init__(self, gpus: Iterable[torch.device]) -> None:
        self._events = {gpu: torch.cuda.current_stream(gpu).record_event() for gpu in gpus}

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

    def hand_over(self, allocated_aside: Iterable[Tensor]) -> None:
        """From here on, the calling thread's streams may use the tensors, and free them."""
        for gpu, event in self._events.items():
            torch.cuda.current_stream(gpu).wait_event(event)
        for tensor in allocated_aside:
            if tensor.is_cuda:
                tensor.record_stream(torch.cuda.current_stream(tensor.device))

    def is_done(self) -> bool:
        return all(event.query() for event in self._events.values())
