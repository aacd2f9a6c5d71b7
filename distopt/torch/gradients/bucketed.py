"""An allreduce in buckets, which may begin while backward still runs.

What travels is a copy, so nothing can race with autograd or the script, and sending it commits to
nothing. When the exchange is due, the ranks find out which gradients are still what was sent.
Those get their result, and the others go through the ordinary exchange.

Every rank sends every bucket once for each exchange that takes place, in the same order, however
its passes went. So the requests match with no negotiation.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from distopt import _core
from distopt.base.kinds import ALLREDUCE
from distopt.collectives.arguments import Max
from distopt.torch import distributed
from distopt.torch.gradients.allreduce import Allreduce, Flags, Scatter
from distopt.torch.gradients.buckets import Bucket
from distopt.torch.gradients.rule import NAME, Rule, Terms
from distopt.torch.gradients.snapshot import is_ordinary, unwatch, watch
from distopt.torch.memory import overlapping
from distopt.training.active import Table
from distopt.world.group import Group
from distopt.world.process_sets import ProcessSet, group_of

# What a rank says of each place. The greatest counts.
_EMPTY, _GOOD, _STALE = range(3)

# By optimizer number. The requests may outlive their optimizer, and must still be answered.
_unfinished: weakref.WeakKeyDictionary[Group, dict[int, list[_core.Request]]]
_unfinished = weakref.WeakKeyDictionary()


# What a gradient was when it was copied, and its version.
_Sent = tuple[weakref.ref[Tensor] | None, int | None]
_ZEROS: _Sent = None, None


class BucketRequests:
    def __init__(
        self, rule: Rule, number: int, buckets: list[Bucket], scatter: Scatter | None
    ) -> None:
        """With `scatter`, a rank gets only the parts that it will update."""
        self.buckets, self.scatter = buckets, scatter
        self.requests: list[_core.Request] = []
        self.changed: list[Tensor] = []  # the parameters whose gradient turned out to be stale
        self._rule, self._number = rule, number
        self._terms: list[Terms] = []
        self._sent: list[list[_Sent]] = []

    @torch.no_grad()
    def send_next(self, terms: Terms) -> None:
        bucket = self.buckets[len(self.requests)]
        gradients, references, versions, _ = _core.read_gradients(bucket.params, False)
        fitting, places = bucket.fitting(gradients), bucket.places
        sent = list(zip(references, versions, strict=True))
        if fitting is not gradients:
            sent = [
                _ZEROS if each is None else was for each, was in zip(fitting, sent, strict=True)
            ]
            places = [
                place for place, each in zip(places, fitting, strict=True) if each is not None
            ]
            gradients = [each for each in fitting if each is not None]
        if len(places) < len(bucket.places):
            bucket.memory.zero_()
        if places:
            torch._foreach_copy_(places, gradients)
            watch(gradients)
        tensors = bucket.places if self.scatter else [bucket.memory]
        request = _request(self._rule, self._number, tensors, terms, self.requests)
        if self.scatter and not isinstance(request, distributed.Transfer):
            request.context = self.scatter(request, bucket.params)
        _send(self._rule, self._number, request, self.requests)
        self._terms.append(terms)
        self._sent.append(sent)

    def send_rest(self, terms: Terms) -> None:
        while len(self.requests) < len(self.buckets):
            self.send_next(terms)

    @torch.no_grad()
    def inspect(self, gradients: Mapping[int, Tensor | None], terms: Terms) -> list[int]:
        """This rank's word on each place. `gradients` are those to exchange, by parameter `id`."""
        words, self.changed = [], []
        for bucket, sent, terms_then in zip(self.buckets, self._sent, self._terms, strict=True):
            good, empty = (_GOOD, _EMPTY) if terms_then == terms else (_STALE, _STALE)
            _, references, versions, _ = _core.read_gradients(bucket.params, False)
            for param, (was, version_then), reference, version in zip(
                bucket.params, sent, references, versions, strict=True
            ):
                if gradients.get(id(param)) is None:
                    reference = version = None
                if id(param) in gradients and was is reference and version == version_then:
                    words.append(good if was else empty)
                else:
                    self.changed.append(param)
                    words.append(_STALE)
        # A result would overwrite another gradient, or be reduced again along with it.
        keys, tensors = list(gradients), [_if_strided(each) for each in gradients.values()]
        if shared := {keys[position] for pair in overlapping(tensors) for position in pair}:
            pairs = zip(_params_of(self.buckets), words, strict=True)
            return [_STALE if id(param) in shared else word for param, word in pairs]
        return words

    @torch.no_grad()
    def store_results(
        self, words: Sequence[int], ranks: int, takes_parts: bool
    ) -> tuple[set[int], bool]:
        """Stores the good results. Returns whose gradients are done, and whether all are."""
        wait_for(self._rule.process_set, self._number)
        done, remaining = set(), iter(words)
        for bucket, request in zip(self.buckets, self.requests, strict=True):
            # A rank may have sent a bucket and then called join(), and so has no word on it.
            is_good = not request.declined and request.sums[1] == ranks
            is_good &= takes_parts or not request.context
            places, gradients = [], []
            for param, place, word in zip(bucket.params, bucket.places, remaining, strict=False):
                if word == _STALE or not is_good:
                    continue
                done.add(id(param))
                if word == _GOOD:
                    if (gradient := param.grad) is None:
                        gradient = param.grad = torch.empty_like(param, dtype=place.dtype)
                    places.append(place)
                    gradients.append(gradient)
            if places:
                torch._foreach_copy_(gradients, places)
        return done, len(done) == len(words)


@dataclasses.dataclass(kw_only=True)
class BucketedAllreduce(Allreduce):
    sent: BucketRequests

    def start(self) -> None:
        self.sent.send_rest(self.terms)

    def try_directly(self, plan: str = "") -> bool:
        return self._conclude(plan, is_tentative=True)

    def run_carefully(self) -> None:
        self._conclude("", is_tentative=False)

    def _conclude(self, plan: str, is_tentative: bool) -> bool:
        self.start()
        gradients = dict(zip(map(id, self.params), self.gradients, strict=True))
        unwatch(list(self.gradients))
        words = self.sent.inspect(gradients, self.terms)
        placed = set(map(id, _params_of(self.sent.buckets)))
        has_others = any(each is not None and key not in placed for key, each in gradients.items())
        table: Table = np.array([has_others, *words], np.uint8)
        request = _core.Request(ALLREDUCE, [table], None, NAME, Max)
        route, self.route = self.route, None
        is_scattered = route and route.scatter and route.scatter == self.sent.scatter
        takes_parts = bool(is_tentative and is_scattered and self._direct_request(route))
        plan += f", {route.name}" if route else ""
        request.context = f"{self.purpose}{plan}, in buckets{' of parts' * takes_parts}"
        request.tentative = is_tentative
        self.write_sums(request)
        self.rule.group.engine.run(request)
        if request.declined:
            return False
        self.read_sums(request)
        done, are_all = self.sent.store_results(table[1:].tolist(), self.active_ranks, takes_parts)
        self.route = route if takes_parts else None
        if table[0] or not are_all:
            rest = [None if key in done else each for key, each in gradients.items()]
            purpose = f"{self.purpose}, outside the buckets"
            tensors = self.params, self.labels, rest, self.are_plain
            Allreduce(self.rule, *tensors, purpose, self.terms, Flags()).run()
        return True


def count_unfinished(group: Group) -> dict[int, int]:
    """By optimizer number, the buckets that this rank has sent and not yet waited for."""
    return {number: len(requests) for number, requests in _unfinished.get(group, {}).items()}


def wait_for(process_set: ProcessSet, number: int) -> None:
    for request in _unfinished.get(group_of(process_set), {}).pop(number, ()):
        distributed.runner_of(request, process_set).wait(request)


def write_off(rule: Rule, number: int, count: int) -> None:
    """Answers the buckets of an optimizer that some rank has dropped, until there are `count`."""
    requests = _unfinished.get(rule.group, {}).get(number, [])
    while len(requests) < count:
        _send(rule, number, _request(rule, number, [], Terms(), requests), requests)
    wait_for(rule.process_set, number)


def _request(
    rule: Rule, number: int, tensors: list[Tensor], terms: Terms, requests: list[_core.Request]
) -> _core.Request:
    name = f"gradients of optimizer {number}, bucket {len(requests)}"
    request = rule.request(tensors, name, terms, rule.uses_torch_distributed(tensors))
    request.sums, request.tentative = (terms.weight, 1, 0, 0), True
    return request


def _send(rule: Rule, number: int, request: _core.Request, requests: list[_core.Request]) -> None:
    rule.runner_of(request).submit(request)
    requests.append(request)
    _unfinished.setdefault(rule.group, {})[number] = requests


def _params_of(buckets: list[Bucket]) -> Iterator[Tensor]:
    return (param for bucket in buckets for param in bucket.params)


def _if_strided(gradient: Tensor | None) -> Tensor | None:
    return (
        gradient
        if gradient is not None and is_ordinary(gradient) and gradient.layout is torch.strided
        else None
    )
