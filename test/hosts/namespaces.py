"""Separate hosts on one machine, for tests and benchmarks.

Each host has its own network stack, name and /dev/shm, and one link, `eth0`, to a switch:

    with Hosts(2, bits_per_second=1e9) as hosts:
        jobs.run(program, 3, launcher=hosts.launcher(jobs.launcher, [2, 1]))
        hosts.bytes_sent()

The namespaces have no names. Each is held by a process that ends with this one, so nothing is left
behind even after a crash, and the machine's own network is never touched.
"""

import contextlib
import functools
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from harness.launchers import Launcher

INTERFACE = "eth0"
_TOOLS = ("unshare", "nsenter", "mount", "hostname", "ip", "tc")
_PATH = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"

_SSH = """#!/bin/sh
while :; do case $1 in -[pilo]) shift 2 ;; -*) shift ;; *) break ;; esac; done
host=$1
shift
case $host in
{cases}
esac
echo "ssh: no such host: $host" >&2
exit 255
"""


class Hosts:
    """Takes their number or their names. `bits_per_second` limits each link in both directions."""

    def __init__(self, hosts, bits_per_second=None):
        self.names = [f"host{index}" for index in range(hosts)] if type(hosts) is int else hosts
        count = len(self.names)
        self.addresses = [f"192.0.2.{index + 1}" for index in range(count)]
        with contextlib.ExitStack() as cleanup:
            self._folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="hosts-")))
            self._switch, *self._holders = (
                cleanup.enter_context(_namespaces()) for _ in range(count + 1)
            )
            self._connect(bits_per_second)
            self.ssh = self._write_ssh()
            self._cleanup = cleanup.pop_all()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        """Also ends whatever still runs on the hosts."""
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._cleanup.close()

    def enter(self, host):
        """What to put before a command to run it on a host, in the caller's working directory."""
        nsenter = shlex.join(_nsenter(self._holders[host]))
        return ["sh", "-c", f'exec {nsenter} env -C "$PWD" "$@"', "sh"]

    def environment(self):
        """Makes either MPI, and Gloo, use the links, and puts the stand-in for ssh on the PATH."""
        return {
            "PATH": f"{self.ssh.parent}:{_PATH}",
            # UCX would otherwise notice that the hosts share a kernel, and go through memory.
            "UCX_TLS": "tcp,self",
            "OMPI_MCA_pml": "ob1",
            "OMPI_MCA_btl": "tcp,vader,self",
            "GLOO_SOCKET_IFNAME": INTERFACE,
        }

    def launcher(self, mpi, ranks):
        """`mpi`, run on host 0, with ranks[h] consecutive ranks on host h."""
        slots = ",".join(f"{name}:{count}" for name, count in zip(self.names, ranks, strict=True))
        if mpi.name == "mpich":
            options = ["-launcher", "ssh", "-launcher-exec", str(self.ssh), "-hosts", slots]
        elif mpi.name == "none":
            options = ["-H", slots]
        else:
            options = ["--mca", "plm_rsh_agent", str(self.ssh), "--host", slots]
        command = (*self.enter(0), *mpi.command, *options)
        return Launcher(mpi.name, command, {**mpi.environment, **self.environment()})

    def bytes_sent(self):
        """What each host has put on its link so far."""
        return [bytes_sent(holder.pid) for holder in self._holders]

    def cut(self, host):
        """Unplugs a host at the switch, so that its packets vanish and no connection is reset."""
        _run(self._switch, f"ip link set port{host} nomaster")

    def mend(self, host):
        _run(self._switch, f"ip link set port{host} master switch")

    def shared_memory(self, host):
        """The host's /dev/shm, as seen from outside."""
        return Path(f"/proc/{self._holders[host].pid}/root/dev/shm")

    def processes(self):
        """What runs on the hosts now."""
        holders = {holder.pid for holder in self._holders}
        networks = {_network_of(pid) for pid in holders} - {None}
        found = []
        for pid in set(psutil.pids()) - holders:
            if _network_of(pid) in networks:
                with contextlib.suppress(psutil.NoSuchProcess):
                    found.append(psutil.Process(pid))
        return found

    def _connect(self, bits_per_second):
        table = self._folder / "hosts"
        entries = [("127.0.0.1", "localhost"), *zip(self.addresses, self.names, strict=True)]
        table.write_text("".join(f"{address} {name}\n" for address, name in entries))
        _run(self._switch, "ip link add switch up type bridge")
        for index, holder in enumerate(self._holders):
            port = f"port{index}"
            _run(
                self._switch,
                f"ip link add {port} type veth peer name {INTERFACE} netns {holder.pid}",
                f"ip link set {port} master switch up",
                # Of two hosts, neither can be sent more than the other's limit lets out.
                *_limit(port, bits_per_second if len(self.names) > 2 else None),
            )
            _run(
                holder,
                f"hostname {self.names[index]}",
                f"mount --bind {shlex.quote(str(table))} /etc/hosts",
                "mount -t sysfs sysfs /sys",  # where MPI looks for network devices
                "mount -t tmpfs tmpfs /dev/shm",
                f"ip address add {self.addresses[index]}/24 dev {INTERFACE}",
                f"ip link set {INTERFACE} addrgenmode none 2>/dev/null || true",
                f"ip link set {INTERFACE} up",
                "ip link set lo up",
                *_limit(INTERFACE, bits_per_second),
            )

    def _write_ssh(self):
        cases = "\n".join(
            f'{name} | {self.addresses[host]}) exec {shlex.join(self.enter(host))} sh -c "$*" ;;'
            for host, name in enumerate(self.names)
        )
        path = self._folder / "ssh"
        path.write_text(_SSH.format(cases=cases))
        path.chmod(0o755)
        return path


def bytes_sent(pid="self"):
    """What the host of a process has put on its link so far. A rank may ask about its own."""
    lines = Path(f"/proc/{pid}/net/dev").read_text().splitlines()
    counters = dict(line.strip().split(":") for line in lines[2:])
    return int(counters[INTERFACE].split()[8])


@functools.cache
def why_unavailable():
    """None if this machine can make hosts."""
    if os.geteuid() != 0:
        return "separate hosts are network namespaces, which need root"
    if missing := [tool for tool in _TOOLS if not shutil.which(tool, path=_PATH)]:
        return f"separate hosts need {', '.join(missing)}; install iproute2 and util-linux"
    try:
        Hosts(1, 1e9).close()
    except OSError as error:
        return f"this machine cannot make network namespaces: {error}"
    return None


def hosts_or_skip(hosts, bits_per_second=None):
    if reason := why_unavailable():
        pytest.skip(reason)
    return Hosts(hosts, bits_per_second)


@contextlib.contextmanager
def _namespaces():
    """A process in new namespaces, which lives until its input is closed."""
    with subprocess.Popen(
        ["unshare", "--net", "--uts", "--mount", "sh", "-c", "echo ready && exec cat"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as holder:
        if (answer := holder.stdout.readline().strip()) != "ready":
            raise OSError(answer)
        yield holder


def _nsenter(holder):
    return ["nsenter", "--target", str(holder.pid), "--net", "--uts", "--mount"]


def _run(holder, *commands):
    result = subprocess.run(
        [*_nsenter(holder), "sh", "-ec", "\n".join(commands)],
        env={"PATH": _PATH},
        capture_output=True,
        text=True,
    )
    if result.returncode:
        raise OSError(result.stderr.strip())


def _limit(device, bits_per_second):
    if bits_per_second is None:
        return []
    # The bucket holds two of the kernel's 64 KiB packets, so that they need not be cut up.
    rate = f"rate {bits_per_second:.0f}bit burst 144kb latency 50ms"
    return [f"tc qdisc add dev {device} root tbf {rate}"]


def _network_of(pid):
    try:
        return os.readlink(f"/proc/{pid}/ns/net")
    except OSError:
        return None
