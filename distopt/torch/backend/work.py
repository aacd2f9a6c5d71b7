"""What a process group returns for a collective that it has started."""

import concurrent.futures
import contextlib
import itertools
import math
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from distopt.base.errors import StallError
from distopt.collectives.calls import Call
from distopt.torch.distributed import Transfer
from distopt.torch.distributed.gpus import Ordering
from distopt.torch.memory import may_overlap, storage_of

_POLL_SECONDS = 0.001
# Older versions wait for ever, in C++, on a work whose Python object is gone.
_KEPT_WORKS = 0 if torch.__version__ >= "2.7" else 64


class Completer:
    """The thread that completes a group's futures, which is all that DDP waits on.

    A future's callbacks may start collectives. Those have one order on all ranks because the
    script's next collective waits for the callbacks.
    """

    def __init__(self) -> None:
        self._local = threading.local()
        self._thread = concurrent.futures.ThreadPoolExecutor(
            1, "distopt-futures", setattr, (self._local, "is_completer", True)
        )
        self._last: concurrent.futures.Future[None] | None = None
        self._streams: dict[torch.device, torch.cuda.Stream] = {}

    def run(self, task: Callable[[], None], gpus: list[torch.device]) -> None:
        def run_aside() -> None:
            with contextlib.ExitStack() as stack:
                for gpu in gpus:  # or the stream that computes would wait for the transfer
                    if gpu not in self._streams:
                        self._streams[gpu] = torch.cuda.Stream(gpu, priority=-1)
                    torch.cuda.set_device(gpu)
                    stack.enter_context(torch.cuda.stream(self._streams[gpu]))
                task()

        if self._is_current():
            task()
        else:
            self._last = self._thread.submit(run_aside)

    def catch_up(self) -> None:
        if self._last and not self._is_current():
            self._last.result()
            self._last = None

    def close(self) -> None:
        self._thread.shutdown()

    def _is_current(self) -> bool:
        return hasattr(self._local, "is_completer")


class Started:
    """A group's collectives, which end in their order as on NCCL, or its messages.

    It holds those whose outcome the script has yet to ask for.
    """

    def __init__(self, is_ordered: bool) -> None:
        self._is_ordered, self._numbers = is_ordered, itertools.count()
        self._works: dict[int, Work] = {}

    def add(self, work: "Work") -> int:
        """A script need not wait for its work, whose tensors must then be freed all the same."""
        own = next(self._numbers)
        for number, each in list(self._works.items()):
            if each.is_completed() and each.is_success() and number < own - _KEPT_WORKS:
                self.remove(number)
        self._works[own] = work
        return own

    def remove(self, number: int) -> None:
        self._works.pop(number, None)

    def before(self, number: float = math.inf) -> list["Work"]:
        works = list(self._works.items()) if self._is_ordered else []
        return [work for own, work in works if own < number]


class Work(dist.Work):
    """Submits the call. `deliver` takes its result, and leaves it in `outputs`."""

    def __init__(
        self,
        call: Call[Any],
        outputs: list[Tensor],
        deliver: Callable[[Any], object] | None,
        completer: Completer,
        started: Started,
    ) -> None:
        super().__init__()
        self._call: Call[Any] | None = call
        self._outputs, self._deliver, self._completer = outputs, deliver, completer
        self._error: Exception | None = None
        self._future: Future[list[Tensor]] | None = None
        self._finishing = threading.Lock()
        self._gpus = list({each.device for each in outputs if each.is_cuda})
        self._delivered = Ordering(())
        self._storages = set(map(storage_of, outputs))
        call.engine.submit(call.request)
        self._started, self._number = started, started.add(self)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout:
            end = time.monotonic() + timeout.total_seconds()
            while not self.is_completed():
                if time.monotonic() > end:
                    raise StallError(
                        f"The collective has not completed in {timeout.total_seconds():g} s, and "
                        "goes on. Wait without a timeout to be told which ranks it lacks."
                    )
                time.sleep(_POLL_SECONDS)
        if error := self.claim():
            raise error
        for work in *self._started.before(self._number), self:
            work._delivered.hand_over((), ())  # another stream may have finished it
        return True

    def claim(self) -> Exception | None:
        """Waits. The error is its own, or an earlier one's that the script has not asked for."""
        self._finish()
        unseen = (each for each in self._started.before(self._number) if each._error)
        failed = self if self._error else next(unseen, self)
        for work in self, failed:
            self._started.remove(work._number)
        return failed._error

    def writes_to(self, tensor: Tensor, storage: int) -> bool:
        is_near = self._call is not None and storage in self._storages
        return is_near and any(may_overlap(each, tensor) for each in self._outputs)

    def _finish(self) -> None:
        for work in *self._started.before(self._number), self:
            work._finish_alone()

    def _finish_alone(self) -> None:
        with self._finishing:
            if (call := self._call) is None:
                return
            try:
                call.engine.wait(call.request)
                with torch.inference_mode(any(each.is_inference() for each in self._outputs)):
                    result = call.finish()
                    if self._deliver:
                        self._deliver(result)
                self._delivered = Ordering(self._gpus)
            except Exception as error:
                self._error = error
            self._call = self._deliver = None

    def is_completed(self) -> bool:
        if (call := self._call) and not self._future and _has_ended(call):
            self._finish()
        return self._call is None

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> Exception | None:
        if self._error:
            self._started.remove(self._number)
        return self._error

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> Future[list[Tensor]]:
        if self._future:
            return self._future
        done: Future[Any] = Future(devices=list(self._gpus))

        def complete() -> None:
            error = self.claim()
            done.set_exception(error) if error else done.set_result(self._outputs)

        # To C++, the exception of `set_exception` is a value, on which DDP would crash.
        self._future = future = done.then(lambda ended: ended.wait())
        self._completer.run(complete, self._gpus)
        return future


class Together(dist.Work):
    def __init__(self) -> None:
        super().__init__()
        self.works: list[Work] = []

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(work.wait(timeout) for work in self.works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self.works)


def _has_ended(call: Call[Any]) -> bool:
    """On a GPU too, where to finish it sooner would make the current stream wait."""
    request = call.request
    return call.engine.poll(request) and (
        not isinstance(request, Transfer) or request.ordering.is_done()
    )
