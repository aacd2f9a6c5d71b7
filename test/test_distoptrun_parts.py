"""What distoptrun does before and around the job: flags, hosts, cores and lines of output."""

import codecs
import os
import queue
import random
import re
import time
from pathlib import Path

import pytest

from distopt import DistoptError
from distopt.cli import flags, hosts, library, run
from distopt.cli.installed import check_frameworks
from distopt.cli.mpirun import invocation_of
from distopt.launching import agent, starter
from distopt.launching.hosts import Host
from distopt.launching.output import Stream, make_folders
from distopt.world.settings import read_settings

_HOSTFILE = "# our nodes, in München\nnode-1 slots=2\n\n10.0.0.7:3  # the new one\nspare\n"
_SLOTS = {"node-1": 2, "10.0.0.7": 3, "spare": 1}


def read(tmp_path, content):
    (tmp_path / "hosts").write_bytes(content)
    return hosts.read_hostfile(str(tmp_path / "hosts"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\r\r\n"])
def test_host_files_as_editors_save_them(tmp_path, encoding, newline):
    assert read(tmp_path, _HOSTFILE.replace("\n", newline).encode(encoding)) == _SLOTS
    with pytest.raises(DistoptError, match=r"line 6 of .* is 'bad one'"):
        read(tmp_path, f"{_HOSTFILE}bad one".replace("\n", newline).encode(encoding))


@pytest.mark.parametrize(
    "text",
    [
        "  node-1\tSlots = 2 max_slots=8\n10.0.0.7 : 3 \nspare",
        "node-1\xa0slots=2\n\ufeff10.0.0.7:03\nspare:1#",
        "node-1\n10.0.0.7:3\nNODE-1\nspare",
    ],
)
def test_host_files_as_people_type_them(tmp_path, text):
    assert list(read(tmp_path, text.encode()).items()) == list(_SLOTS.items())


@pytest.mark.parametrize(
    "entry",
    [
        "-v:2",
        "a:0",
        "a:-1",
        "a:2.5",
        "a:",
        ":2",
        "a b",
        "a;b:1",
        "$a:1",
        "a:2:3",
        "a:" + "9" * 5000,
    ],
)
def test_a_bad_host_is_named_by_its_place(tmp_path, entry):
    with pytest.raises(DistoptError, match=r"line 3 of the host file .* Write `host:2`"):
        read(tmp_path, f"good:1\n\n{entry}\n".encode())
    with pytest.raises(DistoptError, match="entry 2 of -H"):
        hosts.parse_hosts(f"good:1,{entry}")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_host_file_in_wide_characters_is_refused_with_the_remedy(tmp_path, encoding):
    with pytest.raises(DistoptError, match="Save it as UTF-8"):
        read(tmp_path, _HOSTFILE.encode(encoding))


def test_host_files_that_are_missing_empty_or_too_large(tmp_path):
    with pytest.raises(DistoptError, match=r"cannot read .*No such file"):
        hosts.read_hostfile(str(tmp_path / "none"))
    with pytest.raises(DistoptError, match="names no host"):
        read(tmp_path, codecs.BOM_UTF8 + b"# none\n")
    largest = b"a:2\n#".ljust(hosts.LARGEST_FILE_BYTES)
    assert read(tmp_path, largest) == {"a": 2}
    with pytest.raises(DistoptError, match="over 10 MB"):
        read(tmp_path, largest + b" ")


def test_hosts_fill_up_in_order():
    slots = hosts.parse_hosts("b:2, a:3,c,")
    assert list(hosts.fill(slots, 4).items()) == [("b", 2), ("a", 2)]
    with pytest.raises(DistoptError, match="7 ranks, but the hosts have 6 slots"):
        hosts.fill(slots, 7)


@pytest.mark.parametrize("separator", [[], ["--"]])
def test_the_command_keeps_words_that_look_like_flags(separator):
    command = ["python", "-np", "--", "--verbose", "--min-np", "-h", "--n", ""]
    given = flags.parse(["--num-proc=3", "--mpi-args", "-v", "-p22", *separator, *command])
    assert (given.size, given.mpi_args, given.ssh_port) == (3, ["-v"], 22)
    assert (given.command, given.verbose, given.no_stall_check) == (command, False, None)


def test_flags_become_settings():
    words = "-np 1 --timeline-filename t.json --fusion-threshold-mb 0.5 --log-level INFO "
    words += "--stall-check-warning-time-seconds 5 --stall-check-shutdown-time-seconds 9"
    found = read_settings(run.settings_of(flags.parse([*words.split(), "true"])))
    assert (found.timeline, found.fusion_threshold, found.log_level) == ("t.json", 2**19, 20)
    assert (found.stall_warning_seconds, found.timeout_seconds) == (5, 9)
    found = read_settings(
        run.settings_of(flags.parse([*words.split(), "--no-stall-check", "true"]))
    )
    assert (found.warns_of_stalls, found.timeout_seconds) == (False, None)


def test_old_flags_get_a_note_or_an_error(capsys):
    for reason, table in flags.IGNORED:
        for flag, values in table.items():
            given = flags.parse([flag, *["5"] * values, "-np", "2", "true"])
            assert given.command == ["true"]
            assert given.notes == [f"{flag} has no effect: {reason}."]
    for reason, table in flags.REFUSED:
        for flag, values in table.items():
            with pytest.raises(SystemExit, match="2"):
                flags.parse(["-np", "2", flag, *["5"] * values, "true"])
            assert f"{flag}: {reason}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("true", "give the number of ranks"),
        ("-np 2", "give a command"),
        ("-np 0 true", "from 1 to 1048576, not '0'"),
        ("-np true", "not 'true'"),
        ("-n 2 true", "is -np"),
        ("-np 2 --colour red true", "no flag '--colour'"),
        ("-H a --hostfile b true", "not both"),
        ("-np 2 -p 70000 true", "from 1 to 65535"),
        ("-np 2 --fusion-threshold-mb nan true", "not 'nan'"),
        ("-np 2 --network-interfaces -x true", "such as eth0"),
        ("-np 2 --mpi-args ' true", "no closing quotation"),
    ],
)
def test_wrong_flags(capsys, words, message):
    with pytest.raises(SystemExit, match="2"):
        flags.parse(words.split())
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("family", "version"),
    [(library.HYDRA, "4.2"), (library.OPEN_MPI, "4.1.4"), (library.OPEN_MPI, "5.0.1")],
)
def test_no_value_of_a_variable_is_on_the_command_line(monkeypatch, tmp_path, family, version):
    monkeypatch.setenv("API_TOKEN", "hunter2")
    monkeypatch.setenv("PMI_RANK", "3")
    mpirun = library.Mpirun("mpirun", family, version)
    found = invocation_of(mpirun, flags.parse(["-np", "1", "true"]), {"a": 1}, {}, tmp_path)
    assert found.environment["API_TOKEN"] == "hunter2" and "PMI_RANK" not in found.environment
    assert "hunter2" not in " ".join(found.command)


def test_the_mpirun_of_the_library_is_chosen_over_the_first_on_the_path(monkeypatch, tmp_path):
    banners = {"a": "mpirun (Open MPI) 4.1.4", "b": "HYDRA 3.4.1", "c": "HYDRA 4.2.0"}
    for name, banner in banners.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "mpirun").write_text(f"#!/bin/sh\necho '{banner}'\n")
        (tmp_path / name / "mpirun").chmod(0o755)
    monkeypatch.setenv("PATH", os.pathsep.join(str(tmp_path / name) for name in banners))
    for name, folder in [("MPICH 4.2.0", "c"), ("MVAPICH2 2.3.7", "b")]:
        found = library.find_mpirun(library.Library(name, library.HYDRA, None))
        assert found.path == str(tmp_path / folder / "mpirun")
    monkeypatch.setenv("PATH", str(tmp_path / "a"))
    with pytest.raises(DistoptError, match="no mpirun of that MPI"):
        library.find_mpirun(library.Library("MPICH 4.2.0", library.HYDRA, None))


def test_ranks_get_whole_cores_of_one_socket(tmp_path):
    """Two sockets that take turns in the numbering, of two cores with two threads each."""
    for cpu in range(8):
        (topology := tmp_path / f"cpu{cpu}" / "topology").mkdir(parents=True)
        (topology / "physical_package_id").write_text(f"{cpu % 2}\n")
        (topology / "thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}\n")
    cores = starter.cores_of(set(range(8)), str(tmp_path))
    halves = [starter.share_of(cores, rank, 2) for rank in range(2)]
    assert halves == [([0, 4, 2, 6], 2), ([1, 5, 3, 7], 2)]
    for size in range(1, 9):
        shares, threads = zip(*(starter.share_of(cores, r, size) for r in range(size)), strict=True)
        assert all(shares) and sorted(cpu for share in shares for cpu in share) == list(range(8))
        assert set(threads) == {max(1, 4 // size)}
    assert starter.share_of(cores, 3, 9) == ([0, 4, 2, 6, 1, 5, 3, 7], 1)


@pytest.mark.parametrize("seed", range(5))
def test_lines_come_out_whole_however_they_were_cut_up(tmp_path, seed):
    dice = random.Random(seed)
    words = [b"loss", b" ", b"[", b"[0]", b"\xff", b"\n"]
    texts = [b"".join(dice.choices(words, k=200)) + b"\n" for _ in range(11)]
    rest, tagged = dict(enumerate(starter.STARTED + text for text in texts)), b""
    while rest:
        rank, count = dice.choice(list(rest)), dice.randint(1, 20)
        piece, rest[rank] = rest[rank][:count], rest[rank][count:]
        tagged += b"".join(b"[mark,%d]%b" % (rank, part) for part in piece.splitlines(True))
        rest = {rank: text for rank, text in rest.items() if text}
    tagged += b"mpirun's own [words"

    with open(tmp_path / "shown", "wb") as shown:
        folders = make_folders(str(tmp_path), 11)
        stream = Stream("stdout", shown.fileno(), re.compile(rb"\[mark,(\d+)\]"), folders, False)
        for start in range(0, len(tagged), 7 + seed):
            stream.feed(tagged[start : start + 7 + seed])
        stream.close()
    lines = (tmp_path / "shown").read_bytes().splitlines(True)
    assert stream.started == set(range(11)) and lines[-1] == b"mpirun's own [words\n"
    for rank, text in enumerate(texts):
        tag = b"[%d]<stdout>:" % rank
        assert b"".join(line[len(tag) :] for line in lines if line.startswith(tag)) == text
        assert (tmp_path / f"rank.{rank:02}" / "stdout").read_bytes() == text


@pytest.mark.parametrize("name", ["PyTorch", "Lightning", "TensorFlow", "Keras", "JAX"])
def test_the_doctor_knows_the_floors_that_the_package_declares(name):
    package = name.lower().removeprefix("py")
    project = Path(__file__).parents[1].joinpath("pyproject.toml").read_text()
    floor, major, minor = re.search(rf'"{package}>=((\d+)\.(\d+))"', project).groups()
    assert len(list(check_frameworks({name: floor}))) == 1
    _, too_old = check_frameworks({name: f"{major}.{int(minor) - 1}.9"})
    assert f"'{package}>={floor}'" in too_old.remedy


def test_a_report_that_is_torn_by_the_loss_of_its_host(tmp_path):
    (tmp_path / "said").write_bytes(agent.MARK + b'["ended", 0Connection closed.\n')
    (tmp_path / "ssh").write_text(f"#!/bin/sh\ncat {tmp_path}/said\n")
    (tmp_path / "ssh").chmod(0o755)
    host = Host("far", range(1), [], {"PATH": f"{tmp_path}:/usr/bin:/bin"}, None)
    host.start([], {}, [], events := queue.Queue())
    assert events.get(timeout=30)[-1].endswith(b"Connection closed.\n")
    assert events.get(timeout=30) == ["gone", 0]
    host.stop()
    host.kill()


def test_a_slow_reader_splits_no_line():
    shown = []

    def read_slowly(text):
        time.sleep(0 if shown else 1.1)
        shown.append(text)

    stream = Stream("stdout", read_slowly, None, [], False)
    for rank, text in (0, b"one "), (1, b"first\n"), (1, b"second\n"), (0, b"line\n"):
        stream.add(rank, text)
        stream.show_half_lines()
    assert shown == [b"[1]<stdout>:first\n", b"[1]<stdout>:second\n", b"[0]<stdout>:one line\n"]
