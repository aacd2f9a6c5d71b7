"""Sends an optimizer's buckets during backward, and learns from each pass when that is safe.

What a rank learns decides only when it sends. `bucketed` sees to it that a wrong guess costs time
and nothing else.
"""

from __future__ import annotations

import bisect
import itertools
import threading
from typing import Any

from torch import Tensor

from distopt.base.errors import DistoptError
from distopt.collectives.compression import Lossy
from distopt.torch.compiling import skip_frames_of, split_graphs, untraced
from distopt.torch.distributed import Producers
from distopt.torch.gradients.allreduce import Allreduce, Scatter
from distopt.torch.gradients.bucketed import BucketedAllreduce, BucketRequests
from distopt.torch.gradients.buckets import Bucket, Grouping, candidates_of
from distopt.torch.gradients.rule import Rule, Terms
from distopt.torch.memory import gradient_dtype
from distopt.torch.tensors import nbytes_of
from distopt.training.buckets import agree_on_buckets, bucket_bytes_for
from distopt.world.group import Group
from distopt.world.settings import read_settings

_IDLE_EXCHANGES = 16  # after so many without a gradient, a parameter loses its place
_STRIKES = 3  # and so does one whose gradient has changed after it was sent, so often in a row


class Overlap:
    def __init__(self, rule: Rule, grouping: Grouping, is_sharded: bool) -> None:
        settings = read_settings()
        self.is_on = False
        self.buckets: list[Bucket] = []  # alike on all ranks
        self._rule, self._grouping, self._threshold = rule, grouping, settings.fusion_threshold
        is_possible = rule.reducer.is_plain and not isinstance(rule.compression, Lossy)
        self._setting, self._is_sharded = settings.overlap if is_possible else False, is_sharded
        self._scatter: Scatter | None = None  # that the last exchange would have taken
        self._group: Group | None = None  # that has agreed on the buckets
        self._order: list[int] = []  # like all that follow, of parameters by `id`
        self._ends: list[int] = []  # of the buckets in that order
        self._requests: BucketRequests | None = None
        self._terms: Terms | None = None  # set during a pass that may send
        self._ready = 0
        self._producers = Producers()
        self._lock = threading.Lock()  # autograd has a thread for each device

        self._exchanges = 0
        self._arrivals: dict[int, int] = {}  # counted in this pass, and ordered by the last
        self._earlier: list[dict[int, int]] = [{}, {}]  # those of the two passes before
        self._last_seen: dict[int, tuple[int, float]] = {}  # the exchange, and how late in a pass
        self._strikes: dict[int, int] = {}
        self._planned_for: dict[int, Any] = {}
        for function in (Overlap.on_gradient, Producers.note):
            skip_frames_of(function)

    def consider(self, params: list[Tensor]) -> None:
        """Turns it on where it pays. A model can move to a GPU at any time."""
        rule = self._rule
        if self.is_on or self._setting is False or rule.is_alone:
            return
        by_torch = rule.uses_torch_distributed(params)
        if by_torch and self._is_sharded:  # the buckets would take the memory that sharding saves
            return
        self.is_on = bool(self._setting) or rule.group.spans_hosts or by_torch
        if self.is_on:
            nbytes = sum(map(nbytes_of, params))
            split_graphs(bucket_bytes_for(nbytes) if self._threshold is None else self._threshold)

    def begin_pass(self, terms: Terms | None) -> None:
        """With `terms`, the pass is expected to be the last before an exchange on those terms."""
        self._learn()
        self._terms, self._ready, self._producers = terms, 0, Producers()

    def on_gradient(self, param: Tensor, is_final: bool) -> None:
        """Unless `is_final`, another hook is about to see the gradient."""
        with self._lock:
            arrivals, (older, newer) = self._arrivals, self._earlier
            arrivals[id(param)] = arrivals.pop(id(param), 0) + 1
            if self._terms is None or (sent := self._requests) is None:
                return
            self._producers.note(param)
            order, ready, own = self._order, self._ready, id(param)
            while ready < len(order):
                count = arrivals.get(key := order[ready], 0)
                if count < older.get(key, 0) or count < newer.get(key, 0):
                    break
                if key == own and not is_final:
                    break
                ready += 1
            self._ready = ready
            if len(sent.requests) < (full := bisect.bisect_right(self._ends, ready)):
                self._send(sent, full, self._terms)

    @untraced
    def _send(self, sent: BucketRequests, full: int, terms: Terms) -> None:
        try:
            while len(sent.requests) < full:
                self._producers.join()
                sent.send_next(terms)
        except DistoptError:
            # The others may have left. That matters only if an exchange follows, which says so.
            self._terms = None

    def prepare(self, number: int) -> None:
        """Requests that have begun go on, even if their pass has failed or was thrown away."""
        if self.buckets and self._group is not self._rule.group:
            self.forget_buckets()
        if self.buckets and self._requests is None:
            self._requests = BucketRequests(self._rule, number, self.buckets, self._scatter)

    def adapt(self, allreduce: Allreduce) -> Allreduce:
        """Makes it conclude the requests for the buckets, if there are any."""
        self.begin_pass(None)
        if self._survey(allreduce.params) != self._planned_for:
            allreduce.flags = allreduce.flags._replace(wants_new_buckets=1)
        return (
            BucketedAllreduce(**vars(allreduce), sent=self._requests)
            if self._requests
            else allreduce
        )

    def after_exchange(self, allreduce: Allreduce, scatter: Scatter | None) -> None:
        """All ranks call this."""
        self._exchanges += 1
        self._scatter = None if self._rule.reducer.wire else scatter
        if isinstance(allreduce, BucketedAllreduce):
            self._requests = None
            barred = {key: count for key, count in self._strikes.items() if count >= _STRIKES}
            changed = map(id, allreduce.sent.changed)
            self._strikes = {**barred, **{key: self._strikes.get(key, 0) + 1 for key in changed}}
        if allreduce.flags.wants_new_buckets:
            self._plan(allreduce.params)
        self.consider(allreduce.params)

    def forget_buckets(self) -> None:
        """All ranks call this, and none of the buckets is under way."""
        self._use([])
        self._requests, self._planned_for = None, {}

    def _learn(self) -> None:
        if arrivals := self._arrivals:
            for index, key in enumerate(arrivals):
                self._last_seen[key] = self._exchanges, index / len(arrivals)
            self._earlier, self._arrivals = [self._earlier[1], arrivals], {}

    def _survey(self, params: list[Tensor]) -> dict[int, Any]:
        """The form of each gradient that has arrived of late, or None if it is unfit."""
        recent, forms = self._exchanges - _IDLE_EXCHANGES, {}
        for param in params:
            if self._last_seen.get(id(param), (recent,))[0] > recent:
                if param.grad is not None and param.grad.is_sparse:
                    self._strikes[id(param)] = _STRIKES  # also for steps in which it has none
                is_unfit = self._strikes.get(id(param), 0) >= _STRIKES
                form = gradient_dtype(param), param.device, param.shape
                forms[id(param)] = None if is_unfit else form
        return forms

    def _plan(self, params: list[Tensor]) -> None:
        forms = self._planned_for = self._survey(params)
        lateness = {key: self._last_seen[key][1] for key in forms}
        unfit = {key for key, form in forms.items() if form is None}
        unfit = unfit if self.is_on else set(map(id, params))
        self._use([])  # frees their memory first
        candidates = candidates_of(params, lateness, unfit, self._grouping)
        agreed = agree_on_buckets(
            self._rule.ranks, candidates, self._grouping.count, self._threshold
        )
        self._use([[params[position] for position in bucket] for bucket in agreed])
        self._group = self._rule.group

    def _use(self, buckets: list[list[Tensor]]) -> None:
        self.buckets = list(map(Bucket, buckets))
        self._order = [id(param) for params in buckets for param in params]
        self._ends = list(itertools.accumulate(map(len, buckets)))
