"""Scripts that were written for Horovod, started as their users would start them."""

from pathlib import Path

RUN = Path(__file__).with_name("horovod_scripts") / "run.py"


def run(jobs, *commands):
    outcome = jobs.run(Path("-m"), args=["distopt.horovod", RUN, *commands], timeout=240)
    assert outcome.status == 0


def test_pytorch(jobs):
    flags = [
        "",
        "--fp16-allreduce --gradient-predivide-factor 2 --batches-per-allreduce 2",
        "--use-mixed-precision",
        "--use-adasum --fp16-allreduce",
        "--uneven",
    ]
    run(jobs, *(f"torch_classifier.py {each}" for each in flags))


def test_tensorflow_and_keras(jobs):
    run(jobs, "tensorflow_tape.py", "keras_fit.py")
