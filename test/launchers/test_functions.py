"""`distopt.launch`, in a script and in a notebook, and `horovod.run`."""

import os
import re
import signal
import sys
import threading
import time

import nbformat
import numpy as np
import psutil
import pytest
from nbclient import NotebookClient

import distopt
from commands import is_alive, wait_until
from harness.launchers import TESTS, base_environment
from hosts.namespaces import hosts_or_skip
from launchers.support import PLAIN


@pytest.fixture(autouse=True)
def no_rank_is_left():
    before = set(psutil.Process().children(recursive=True))
    yield
    assert (
        not {each for each in psutil.Process().children() if "agent" in str(each.cmdline())}
        - before
    )


def test_results_come_back_by_rank_again_and_again(capsys):
    offset = np.arange(3)

    def work(factor, *, length):
        distopt.init()
        print("é from", distopt.rank())
        return distopt.rank(), distopt.allreduce(offset * factor, op=distopt.Sum), bytes(length)

    for size, length in [(3, 30_000_000), (1, 0)]:
        results = distopt.launch(work, size, args=(2,), kwargs={"length": length})
        assert [(rank, total.tolist(), len(rest)) for rank, total, rest in results] == [
            (rank, [0, 2 * size, 4 * size], length) for rank in range(size)
        ]
    assert "[2]<stdout>:é from 2\n" in capsys.readouterr().out and not distopt.is_initialized()


class Stubborn(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


@pytest.mark.parametrize(
    ("before", "after", "kind", "message"),
    [
        ("", "{}['key']", KeyError, "(?s)on rank 1:.* in work.*KeyError: 'key'"),
        ("1 / 0", "", ZeroDivisionError, "on rank 1:"),
        ("", "raise Stubborn(1, 2)", distopt.DistoptError, "Stubborn: 1 and 2"),
        ("", "os.kill(os.getpid(), 9)", distopt.DistoptError, "rank 1 on .* killed by signal 9"),
        ("", "sys.exit(0)", distopt.DistoptError, "rank 1 on .* exited"),
    ],
    ids=["raises", "before-init", "cannot-be-unpickled", "is-killed", "exits"],
)
def test_the_first_failure_is_raised(before, after, kind, message):
    def work(names):
        is_victim = os.environ["HOROVOD_RANK"] == "1"
        exec(before * is_victim, names)
        distopt.init()
        distopt.barrier()  # all are through init()
        exec(after * is_victim, names)
        distopt.barrier()

    with pytest.raises(kind) as raised:
        distopt.launch(work, 3, [{"os": os, "sys": sys, "Stubborn": Stubborn}])
    assert re.search(message, f"{raised.value} {raised.value.__cause__}")


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ([print, 0], ValueError, "np must be"),
        ([None], TypeError, "callable"),
        ([print, 2, "text"], TypeError, "args must be a tuple"),
        ([print, 2, [threading.Lock()]], TypeError, "cannot be pickled"),
    ],
)
def test_wrong_arguments_start_nothing(arguments, kind, message):
    with pytest.raises(kind, match=message):
        distopt.launch(*arguments)


def test_ctrl_c_ends_the_ranks_and_their_children(tmp_path):
    def work():
        if not (child := os.fork()):
            time.sleep(600)
        (tmp_path / f"{os.getpid()} {child}").touch()
        time.sleep(600)

    def interrupt():
        while len(list(tmp_path.iterdir())) < 2:
            time.sleep(0.02)
        os.kill(os.getpid(), signal.SIGUSR2)

    former = signal.signal(signal.SIGUSR2, signal.default_int_handler)
    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        distopt.launch(work)
    signal.signal(signal.SIGUSR2, former)
    ranks, children = zip(*(path.name.split() for path in tmp_path.iterdir()), strict=True)

    def survivors(pids):
        return [each for each in psutil.process_iter() if str(each.pid) in pids and is_alive(each)]

    assert not survivors(ranks)
    wait_until(lambda: not survivors(children), seconds=5)  # they are killed, but not waited for


def test_the_example_notebook_in_a_real_kernel(tmp_path):
    notebook = nbformat.read(TESTS.parent / "examples" / "notebook.ipynb", 4)
    notebook.cells.append(nbformat.v4.new_code_cell("distopt.launch(lambda: 1 / 0)"))
    client = NotebookClient(notebook, timeout=120, allow_errors=True)
    client.km = client.create_kernel_manager()
    client.km.transport, client.km.ip = "ipc", str(tmp_path / "k")
    client.km.kernel_spec.argv[0] = sys.executable
    client.execute(env=base_environment() | PLAIN.environment, cwd=tmp_path)
    *outputs, last = [cell.outputs for cell in notebook.cells if cell.cell_type == "code"]
    assert "error" not in [each.output_type for cell in outputs for each in cell]
    assert "[1]<stdout>:" in str(outputs) and str(outputs).count("[3.0, -2.0, 0.5]") >= 2
    assert last[-1].ename == "ZeroDivisionError" and "on rank" in str(last[-1].traceback)


def test_horovods_run_on_two_hosts(jobs):
    program = """
        import socket, distopt.horovod
        distopt.horovod.install()
        import horovod

        def work(word):
            distopt.init()
            return word, socket.gethostname(), int(distopt.allreduce(1, op=distopt.Sum))

        print(horovod.run(work, ("on",), np=3, hosts="host0:1,host1:2", use_gloo=True))
    """
    with hosts_or_skip(2) as hosts:
        launcher = type(PLAIN)("host0", (*hosts.enter(0), "sh", "-c", 'shift; exec "$@"'), {})
        outcome = jobs.run(program, launcher=launcher, env=hosts.environment())
    assert outcome.output == f"{[('on', 'host0', 3), *[('on', 'host1', 3)] * 2]}\n"
