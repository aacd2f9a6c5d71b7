"""`distopt report`, on timelines whose answers are known."""

import json
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from distopt.cli.main import main
from distopt.report import reading
from distopt.report.breakdown import PARTS, break_down
from distopt.report.verdict import notes, slow_ranks, verdict
from timelines import Trace

FIRST_RELEASE = Path(__file__).parent / "data/timeline_1.json"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def report(capsys):
    def run(text, *options, status=0):
        Path("trace.json").write_bytes(text if isinstance(text, bytes) else text.encode())
        assert main(["report", "trace.json", *options]) == status
        return "".join(capsys.readouterr())

    return run


def analyse(trace, step=None):
    Path("trace.json").write_text(trace.text())
    return break_down(reading.read_timeline(Path("trace.json")), step)


def assert_steps(found, count, *by_rank):
    """The milliseconds of compute, exchange, waiting and join() in each rank's mean step."""
    assert found.step_count == count
    for rank, expected in enumerate(by_rank):
        parts = [1000 * found.ranks[rank].parts[part] / count for part in PARTS]
        assert parts == pytest.approx([*expected, 0][:4], abs=1e-6)
    for part in PARTS:
        assert found.steps[part].sum() == pytest.approx(found.share(part) * found.seconds, abs=1e-9)


def with_a_slow_rank(**how):
    trace = Trace("aab", **how)
    start = trace.meet("broadcast.weights", [5000, 1, 1], transfer=50, bytes=10**9)
    trace.steps([[40, 50, 90]] * 11, start=start, transfer=8, latency=2)
    return trace


@pytest.mark.parametrize("says_blocked", [True, False])
@pytest.mark.parametrize("leads", [{}, {2: 7000}, {2: -3000}])
def test_a_slow_rank_whatever_its_clock(says_blocked, leads):
    found = analyse(with_a_slow_rank(says_blocked=says_blocked, leads=leads))
    assert_steps(found, 10, (40, 10, 50), (50, 10, 40), (90, 10, 0))
    assert found.steps["waiting"] == pytest.approx([0.03] * 10)
    assert found.delays == pytest.approx({(2, step): 0.09 for step in range(10)})


def test_the_text(report):
    trace = Trace("aab")
    trace.steps([[4, 5, 95]] + [[45, 55, 95]] * 10, transfer=5)
    assert report(trace.text(), "--no-plot").splitlines() == [
        "3 ranks, 10 steps of 100 ms, from one allreduce 'gradients' to the next.",
        "",
        "rank  host  compute  exchange  waiting  mostly for",
        "0     a         45%        5%      50%  rank 2",
        "1     a         55%        5%      40%  rank 2",
        "2     b         95%        5%       0%",
        "all             65%        5%      30%",
        "",
        "collective             exchange  waiting  mostly for",
        "allreduce 'gradients'        5%      30%  rank 2",
        "",
        "Rank 2 on b is slow: the others wait 45% of the time. Look at its data loading and its "
        "host.",
    ]


@pytest.mark.parametrize(
    ("work", "transfer", "words"),
    [
        ([[99, 98, 97, 99]] * 21, 1, "Compute takes 98% of the time"),
        ([[60] * 4] * 21, 40, "The exchange holds the ranks up for 40%"),
        ([[50, 50, 100, 99]] * 21, 0, "Rank 2 on b is slow"),
        (
            [[50, 50, 100, 99], [50, 50, 99, 100]] * 10,
            0,
            "Ranks 2, 3 on b are slow: the others wait 50%",
        ),
        (
            [[9, 3, 9, 3], [3, 9, 3, 9]] * 10 + [[9, 3, 9, 3]],
            0,
            "Ranks wait 33% of the time, and no",
        ),
        (
            [[10] * 4] + ([[10] * 4] * 9 + [[110, 10, 10, 10]]) * 2,
            0,
            "Rank 0 on a holds up the job now and then: the others wait 50% of the time, mostly in "
            "2 of the 20 steps",
        ),
    ],
)
def test_verdicts(work, transfer, words):
    trace = Trace("aabb")
    trace.steps(work, transfer=transfer)
    [sentence] = verdict(analyse(trace))
    assert sentence.startswith(words)


@pytest.mark.parametrize("says_blocked", [True, False])
def test_what_overlaps_with_compute_is_not_counted_twice(says_blocked):
    """Rank 1 is 10 ms behind. The first bucket is all hidden, and the second in part."""
    trace, bucket = Trace("ab", says_blocked), "allreduce.gradients of optimizer 0, bucket "
    for t in range(0, 600, 100):
        for rank, lag in enumerate((0, 10)):
            trace.call(rank, bucket + "0", t + 20 + lag, t + 30, t + 50, blocked=0, bytes=999)
            trace.call(rank, bucket + "1", t + 60 + lag, t + 70, t + 99, 34 - lag, bytes=999)
            trace.call(rank, "allreduce.gradients", t + 99, t + 99, t + 100, queued=34 - lag)
    found = analyse(trace)
    assert_steps(found, 5, (65, 30, 5), (75, 25, 0))
    assert [found.ranks[rank].hidden for rank in (0, 1)] == pytest.approx([0.1, 0.125])
    assert found.step_name == "allreduce.gradients" and not slow_ranks(found)
    assert "hidden behind compute" in notes(found)[0]


def test_threads_that_wait_in_two_sets_at_once():
    trace = Trace("aa")
    for t in range(0, 300, 100):
        trace.meet("barrier", [t + 10, t + 60], tid=1)
        trace.meet("allreduce.gradients", [t + 30, t + 100])
    assert_steps(analyse(trace), 2, (10, 0, 90), (100, 0, 0))


def test_a_delay_that_is_passed_on_and_a_number_that_another_set_gets():
    trace = Trace("aaa")
    trace.meet("allgather.add_process_set", [1, 1, 1])
    trace.meet("allreduce", {0: 2, 1: 3}, tid=1)
    trace.meet("allgather.add_process_set", [4, 4, 4])
    for t in range(10, 500, 100):
        trace.meet("allreduce", {1: t + 20, 2: t + 80}, tid=1)
        trace.meet("allreduce.gradients", [t + 40, t + 100, t + 99])
    found = analyse(trace)
    assert_steps(found, 4, (40, 0, 60), (40, 0, 60), (99, 0, 1))
    assert [set(found.ranks[rank].waited_for) for rank in range(3)] == [{1}, {2}, {1}]
    assert slow_ranks(found) == [2]


def test_a_rank_in_join_waits_for_nobody():
    trace = Trace("aa")
    trace.steps([[100, 100]] * 3)
    for t in (300, 400):
        trace.call(0, "join", t, t + 100, t + 100, outcome="stood in")
        trace.call(1, "allreduce.gradients", t + 100, t + 100, t + 100)
    found = analyse(trace)
    assert_steps(found, 4, (50, 0, 0, 50), (100, 0, 0))
    [sentence] = verdict(found)
    assert sentence.startswith("Ranks spend 25% of the time in join()")


def test_what_ends_a_step():
    trace = Trace("aa")
    start = trace.steps([[1, 1]] * 2, "broadcast", bytes=10**9)
    for step in range(12):
        start = trace.steps([[1, 1]] * 3, "allreduce", start)
        start = trace.steps([[1, 1]], "allreduce", start, bytes=1000)
        if step % 4 == 0:
            start = trace.steps([[0, 0]], "allgather.scores", start, bytes=step)
    assert_steps(analyse(trace), 11, (4, 0, 0))
    assert_steps(analyse(trace, "scores"), 2, (16, 0, 0))

    trace = Trace("aa")
    start = trace.steps([[1, 1]] * 2, bytes=10**9)  # before there are buckets
    for _ in range(9):
        start = trace.steps([[1, 1]], start=start, outcome="declined")
        start = trace.steps([[1, 1]], "allgather", start, bytes=10**6)
        start = trace.steps([[1, 1]], start=start)
    assert_steps(analyse(trace), 8, (3, 0, 0))

    trace = Trace("aa")
    trace.meet("barrier", [10, 40], transfer=10)
    assert_steps(analyse(trace), 1, (0, 10, 30), (30, 10, 0))


def test_what_the_file_lacks_is_said():
    trace = Trace("ab", leads={1: -250})
    end = trace.steps([[100, 50]] * 9, transfer=1, external=True)
    trace.call(0, "allreduce.loss", end, end + 60_000, end + 60_000, outcome="unfinished")
    trace.events.append({"name": "dropped", "ph": "M", "pid": 1, "args": {"collectives": 7}})
    found = analyse(trace)
    assert_steps(found, 6, (100, 1, 0), (50, 1, 50))
    words = "rank 0 had waited 60.0 s for allreduce 'loss'", "lacks 7 calls", "clock", "NCCL"
    for note, expected in zip(notes(found), words, strict=True):
        assert expected in note


def test_a_file_that_ends_anywhere(report):
    text = with_a_slow_rank().text()
    for end in range(len(text) - 1300, len(text) - 1, 13):
        output = report(text[:end], "--no-plot")
        assert "Rank 2 on b is slow: the others wait 45%" in output and "ends abruptly" in output
    assert "ends abruptly" in report(text[:-200] + "\0" * 4096, "--no-plot")


def test_a_file_that_was_saved_again(report):
    trace = with_a_slow_rank()
    expected = report(trace.text(), "--no-plot")
    for text in (json.dumps(trace.events[::-1], indent=2), trace.text().encode("utf-16")):
        assert report(text, "--no-plot") == expected


def test_a_file_of_the_first_release(report):
    """PyTorch on two ranks with overlap, of which rank 1 sleeps for 0.2 s in each step."""
    output = report(FIRST_RELEASE.read_text(), "--no-plot")
    assert output.startswith("2 ranks, 5 steps of") and "Rank 1 on node1 is slow" in output


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("[", "", "not a list of events"),
        ("[", '{"traceEvents": [', "not a list of events"),
        ('"cat": "wait"', '"cat": "cpu_op"', "none of distopt's collectives"),
        ('"pid": 1,', '"pid": 1', "line 4 is not an event"),
        ("[", "[7,", "line 1 is not an event"),
        ("[", "[" * 100_000, "line 1 is not an event"),
        ("]", '][{"ph": "M"}, {"ph": "M"}]', "is not an event"),
        ('"ts"', '"time"', "Event 5 is not distopt's: it lacks 'ts'"),
        ('"dur": 0', '"dur": NaN', "'dur' must be a number from 0 to 2**63, not nan"),
        ('"dur": 0', '"dur": -1', "'dur' must be a number"),
        ('"tid": 0', '"tid": "\\u001b"', "'tid' must be a number from 0 to 2**63, not '\\x1b'"),
        ('"tid": 0', '"tid": 0.5', "'tid' must be a whole number"),
        ('"allreduce.gradients"', "null", "'tensor' must be text"),
        ('"args": {"tensor"', '"args": 1, "x": {"tensor"', "Event 5 is not distopt's"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_input(report, old, new, words):
    output = report(with_a_slow_rank().text().replace(old, new), status=1)
    assert output.startswith("distopt report: trace.json: ") and words in output
    assert output.count("\n") == 1 and not list(Path().glob("*.png"))


def test_other_refusals(report, capsys, monkeypatch):
    text = with_a_slow_rank().text()
    assert "frequent ones are 'allreduce.gradients'" in report(text, "--step", "loss", status=1)
    assert "not a list of events" in report("", status=1)
    assert main(["report", "missing.json"]) == main(["report", "."]) == 1
    assert capsys.readouterr().err.count("It cannot be read") == 2
    with open("large.json", "wb") as file:
        file.truncate(reading.LARGEST_FILE_BYTES + 1)
    assert main(["report", "large.json"]) == 1
    assert "limit of 500 MB" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["report", "trace.json", "--plot", "notes.txt"])


def test_the_plot_takes_a_new_file_and_names_stay_text(report):
    name = "$\\frac{$ <b>&\x1b[2J\n\u202e\ud800 名"
    escaped = "$\\frac{$ <b>&\\x1b[2J\\n\\u202e\\ud800 名"
    trace = Trace([name] * 40)
    trace.steps([[10] * 39 + [20]] * 3, f"allreduce.{name}")
    Path("trace.png").write_text("mine")
    output = report(trace.text())
    assert output.endswith("The plot is in trace-2.png\n") and output.count(f"'{escaped}'") == 2
    assert output.replace("\n", "").isprintable() and output.count("\n") < 30
    assert f"Rank 39 on {escaped} is slow" in output
    assert Path("trace.png").read_text() == "mine"
    assert Path("trace-2.png").read_bytes().startswith(b"\x89PNG")

    Path("asked.svg").write_text("old")
    report(trace.text(), "--plot", "asked.svg")
    assert f"allreduce '{escaped}'" in "".join(ElementTree.parse("asked.svg").getroot().itertext())
    Path("link.svg").symlink_to("trace.json")
    assert "is the timeline itself" in report(trace.text(), "--plot", "link.svg", status=1)
    assert "cannot be written" in report(trace.text(), "--plot", "missing/a.svg", status=1)


def test_without_matplotlib(report, monkeypatch):
    monkeypatch.delitem(sys.modules, "distopt.report.plot", raising=False)
    for module in ("matplotlib", "matplotlib.style"):
        monkeypatch.setitem(sys.modules, module, None)
    for options, status in (((), 0), (("--plot", "a.png"), 1)):
        output = report(with_a_slow_rank().text(), *options, status=status)
        assert "is slow" in output and output.endswith("pip install 'distopt[report]'\n")
