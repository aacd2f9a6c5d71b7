"""`distopt.launch`."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from distopt.base.checks import check_integer
from distopt.base.errors import DistoptError
from distopt.world.elastic.bounds import Bounds, Pool
from distopt.world.membership import MOST_RANKS

Result = TypeVar("Result")

_RANK = (
    "import sys; sys.path.insert(0, sys.argv[1]); from distopt.launching import rank; rank.main()"
)


def launch(
    function: Callable[..., Result],
    np: int = 2,
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    min_np: int | None = None,
) -> list[Result]:
    """Runs `function(*args, **kwargs)` on `np` new ranks of this host, and returns their results.

    It needs no MPI, and works in a notebook. The function calls `init()` itself. It is pickled,
    with the globals that it uses, and so is its result. If a rank raises, so does this, with that
    rank's traceback. No rank outlives the call.

    With `min_np` the job is elastic: lost ranks are replaced, and it goes on while that many are
    left. The results are those of the last ranks.

    >>> def total():
    ...     distopt.init()
    ...     return int(distopt.allreduce(distopt.rank() + 1, op=distopt.Sum))
    >>> distopt.launch(total, np=2)
    [3, 3]
    """
    ranks_on = {"localhost": check_integer("np", np, 1, MOST_RANKS)}
    elastic = None if min_np is None else (Bounds.checked(np, min_np, None), Pool(ranks_on))
    return launch_on(ranks_on, function, args, kwargs, elastic=elastic)


def launch_on(
    ranks_on: Mapping[str, int],
    function: Callable[..., Result],
    args: Iterable[Any],
    kwargs: Mapping[str, Any] | None,
    variables: Mapping[str, str] | None = None,
    ssh: Sequence[str] = (),
    start_timeout: float = 0,
    elastic: tuple[Bounds, Pool] | None = None,
) -> list[Result]:
    # Not at the top, since every rank's import of distopt would pay for them.
    from distopt.launching import output, starter, tasks
    from distopt.launching.elastic_job import ElasticJob
    from distopt.launching.job import Job

    call = tasks.pack_call(function, args, kwargs)
    package_folder = os.path.dirname(sys.modules["distopt"].__path__[0])
    plan = starter.Plan.here([sys.executable, "-c", _RANK, package_folder])
    variables, streams = variables or {}, output.python_streams()
    if elastic:
        job: Job = ElasticJob(plan, *elastic, variables, streams, ssh)
    else:
        job = Job(plan, ranks_on, variables, streams, ssh)
    job.task = json.dumps([list(map(str, sys.path)), call])
    status, cause = job.run(start_timeout), job.first_cause()
    outcomes = job.outcomes
    if status and cause and len(outcomes.get(cause.rank, ())) > 1:
        raise tasks.unpack_error(cause.rank, *outcomes[cause.rank])
    if late := job.timed_out and job.not_started():
        raise DistoptError(f"The ranks {late!s:.200} did not start. Check ssh to their hosts.")
    if status:
        raise DistoptError(f"The job has failed: {cause.text if cause else 'it was aborted'}.")
    if missing := [rank for rank in job.ranks if rank not in outcomes]:
        raise DistoptError(f"Rank {min(missing)} exited, where its function should have returned.")
    return [tasks.unpack(*outcomes[rank]) for rank in job.ranks]
