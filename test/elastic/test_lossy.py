"""The lossy methods go on while ranks come and go."""

import pytest

from elastic.support import run

TOGETHER, APART = ["int8", "powersgd"], ["one step", "streaming"]
PROGRAM = """if True:
    import numpy as np

    import distopt
    import lossy_references as formulas
    from distopt import Compression, DiLoCo
    from elastic.support import *
    from lossy_learners import learner_of

    distopt.init()
    METHODS = {
        "int8": {"compression": Compression.int8},
        "powersgd": {"compression": Compression.powersgd(4, start=1)},
        "one step": {"local_steps": DiLoCo(every=1, lr=1, momentum=0)},
        "streaming": {"local_steps": DiLoCo(4, 1, 0, 2, 1), "compression": Compression.int8},
    }
    learners = {name: learner_of(KIND, **METHODS[name]) for name in NAMES}
    state = type(learners[NAMES[0]]).elastic_state(list(learners.values()), step=0)
    targets = [formulas.noise(0, item) for item in range(6)]
    minimum = formulas.exact_mean(targets)

    @distopt.elastic.run
    def train(state):
        note_start(state.step)
        while state.step < 120:
            own = targets[distopt.rank() :: distopt.size()]
            for learner in learners.values():
                pairs = zip(learner.weights(), formulas.exact_mean(own), strict=True)
                learner.step([np.float32(weight - target) for weight, target in pairs], len(own))
            state.step += 1
            if state.step in (7, 14):
                die_once(state.step, state.step % 2)
            state.commit()
            if state.step >= 22:
                await_ranks(state, 3)
            if state.step == 30 and "one step" in NAMES:
                left = (1 - formulas.LR) ** 30
                exact = [m + left * (s - m) for s, m in zip(formulas.start(), minimum, strict=True)]
                formulas.assert_close(learners["one step"].weights(), exact)

    train(state)
    for name, learner in learners.items():
        assert learner.is_same_on_all_ranks(), name
        error = max(np.abs(w - m).max() for w, m in zip(learner.weights(), minimum, strict=True))
        assert error < 0.02, (name, error)
    print("all have arrived")
"""


@pytest.mark.full
@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("pytorch", TOGETHER + APART),
        ("optax", TOGETHER + APART),
        ("torch", TOGETHER),  # A KerasState has one model, which cannot be both.
        ("torch", APART),
    ],
)
def test_ranks_are_lost_and_added(tmp_path, kind, names):
    program = f"KIND, NAMES = {kind!r}, {names}\n{PROGRAM}"
    job = run(tmp_path, "-np 3 --min-np 1", program, {"KERAS_BACKEND": "torch"})
    assert job.status == 0 and job.err.count("killed by signal 9") == 2
    assert job.out.count("all have arrived") == 3
