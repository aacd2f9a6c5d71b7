"""Lets the ranks of a `fit` have different numbers of batches.

A rank that has run out shadows the others' updates as in `join()`, and then catches up. If
all ran out together, which one small collective shows, nothing else happens.
"""

from typing import Any

from distopt.base.errors import DistoptError
from distopt.collectives.joining import shadow
from distopt.keras.batch_norm.normalization import Accumulation
from distopt.keras.batch_norm.synchronized import mixes_ranks
from distopt.keras.update.pipeline import Pipeline
from distopt.keras.values import to_array
from distopt.traced.learners import trained_learners
from distopt.training.active import ActiveRanks
from distopt.world.process_sets import group_of, registered


def check_steps(model: Any, pipelines: list[Pipeline], steps: list[int | None]) -> None:
    """At the start, where Keras knows each rank's number of batches."""
    if len(set(steps) - {None}) < 2:
        return
    if any(pipeline.outer_steps for pipeline in pipelines):
        raise DistoptError(
            f"With local_steps all ranks need the same number of batches, but they have {steps}. "
            "Give all the same steps_per_epoch."
        )
    if not _can_hand_in(model, pipelines):
        raise DistoptError(_NO_WAY_IN)


def end_batches(model: Any, pipelines: list[Pipeline], ranks: ActiveRanks) -> None:
    """Returns once all ranks have made their last pass of the epoch, and are alike again."""
    if any(pipeline.outer_steps for pipeline in pipelines):
        return  # the merge that follows raises unless all ran out together
    members = set(ranks.process_set.ranks)
    sets = [s for s in registered().values() if s.included() and members.issuperset(s.ranks)]
    has_windows = any(pipeline.window.length > 1 for pipeline in pipelines)
    passes = [pipeline.window.passes() for pipeline in pipelines]
    updates = _updates(pipelines)  # which also waits for the steps that JAX has queued
    met = None
    # That allgather cannot see ranks that wait within a smaller set.
    if has_windows or len(sets) == 1:
        met = ActiveRanks(ranks.process_set, "the end of an epoch's batches").try_gather_objects(
            passes
        )
        if met and len(met) == len(members) and all(each == passes for each in met.values()):
            return
    others_go_on, can_hand_in = met is None, _can_hand_in(model, pipelines)
    norms = [x for x in model._flatten_layers() if isinstance(x, Accumulation) and x.built]
    if others_go_on and can_hand_in:
        for norm in norms if has_windows else ():
            norm.flush()
        for learner in trained_learners():
            if any(learner is pipeline.joining for pipeline in pipelines):
                learner.before_join()
        passes, updates = [pipeline.window.passes() for pipeline in pipelines], _updates(pipelines)
    groups = {each: group_of(each) for each in sets}
    for group in groups.values():
        group.flush()
    last = shadow(groups)[ranks.process_set]

    reports = ranks.gather_objects((not others_go_on, passes, updates), "who has trained longest")
    root = max(reports, key=lambda rank: (*reports[rank][:2], rank == last))
    for pipeline, count in zip(pipelines, reports[root][1], strict=True):
        pipeline.joining.broadcast(root)
        pipeline.window.set_passes(count)
    if norms:
        counters = [norm.window_passes for norm in norms]
        pipelines[0].ranks.broadcast(counters, "the passes of layers", root_rank=root)
    is_late = any(any(each) and made != reports[root][2] for _, each, made in reports.values())
    if is_late and not can_hand_in:
        raise DistoptError(_NO_WAY_IN)


def _updates(pipelines: list[Pipeline]) -> list[int]:
    return [int(to_array(pipeline.family.optimizer.iterations)) for pipeline in pipelines]


def _can_hand_in(model: Any, pipelines: list[Pipeline]) -> bool:
    """A partial window goes into the others' next collective, which must then be its update."""
    lengths = {pipeline.window.length for pipeline in pipelines}
    return lengths == {1} or (len(lengths) == 1 and not mixes_ranks(model))


_NO_WAY_IN = (
    "The ranks have different numbers of batches, and one that runs out cannot hand in its partial "
    "window of accumulated passes, because the others communicate in every pass (for synchronised "
    "batch normalisation, or another optimizer). Give all the same steps_per_epoch, or do without "
    "accumulation."
)
