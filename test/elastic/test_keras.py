"""`KerasState`, in each Keras."""

from pathlib import Path

import pytest

from elastic.support import run

OPENING = "from elastic.keras_training import *\n"


def environment(keras):
    backend = keras.split()[-1] if keras.endswith(("jax", "torch")) else "tensorflow"
    return {"KERAS": keras, "KERAS_BACKEND": backend, "TF_CPP_MIN_LOG_LEVEL": "3"}


@pytest.mark.full
@pytest.mark.parametrize(
    ("keras", "way"),
    [
        ("keras jax", "fit"),
        ("keras jax", "loop"),
        ("keras torch", "fit"),
        ("keras graph", "fit"),
        ("keras xla", "loop"),
        ("tf_keras legacy", "fit"),
        ("tf_keras graph", "loop"),
    ],
)
def test_ranks_are_lost_and_added(tmp_path, keras, way):
    job = run(tmp_path, "-np 3 --min-np 1", f"{OPENING}main({way!r})", environment(keras))
    assert job.status == 0 and "as undisturbed" in job.out
    assert job.err.count("killed by signal 9") == 2 and job.starts()[-1]["size"] == 3


@pytest.mark.full
@pytest.mark.parametrize("keras", ["keras jax", "tf_keras graph"])
def test_a_checkpoint_resumes_within_an_epoch_at_another_size(tmp_path, keras):
    stop = "lambda state: np.array(state.optimizer.iterations) == 8 and die_once('term', 1, 15)"
    program = f"{OPENING}main('fit', {stop}, checkpoint='run')"
    assert run(tmp_path, "--mpi -np 2", program, environment(keras)).status == 143
    job = run(tmp_path, "--mpi -np 1", program, environment(keras))
    assert job.status == 0 and "commit-000000007" in job.err and "as undisturbed" in job.out


@pytest.mark.full
@pytest.mark.parametrize("way", ["fit", "tape"])
def test_horovods_scripts(tmp_path, way):
    script = Path(__file__).parents[1] / "horovod_scripts/keras_elastic.py"
    program = (
        f"import distopt.horovod, runpy\ndistopt.horovod.install()\nrunpy.run_path('{script}')"
    )
    job = run(tmp_path, "-np 3 --min-np 2", program, {**environment("keras graph"), "WAY": way})
    assert job.status == 0 and job.out.count("alike after 4 epochs") == 3
    assert job.out.count("from epoch 1, batch 2, on 2 ranks") == 2
