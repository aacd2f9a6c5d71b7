"""The variables that a launcher gives its ranks."""

import os
import re
from collections.abc import Mapping, Sequence

# What describes this host, this login or an outer job would be wrong on the ranks.
_NOT_FORWARDED = re.compile(
    r"HOSTNAME|SSH_(CLIENT|CONNECTION|TTY)|_DISTOPT_(PARENT|KEEPER|AGENT|ELASTIC|PLAN_\d+)"
    r"|TORCHELASTIC_(RUN_ID|USE_AGENT_STORE)|HOROVOD_(LOCAL_)?(RANK|SIZE)|MV2_COMM_WORLD_\w+"
    r"|PMI_(RANK|SIZE|FD|PORT|ID)|PMIX_(RANK|NAMESPACE|SERVER_\w+)|OMPI_COMM_WORLD_\w+|MPI_LOCAL\w+"
)


def for_ranks(variables: Mapping[str, str]) -> dict[str, str]:
    inherited = {
        name: text for name, text in os.environ.items() if not _NOT_FORWARDED.fullmatch(name)
    }
    # The ranks write to pipes, and a job that is aborted would lose what Python holds back.
    return {"PYTHONUNBUFFERED": "1", **inherited, **variables}


def for_network(interfaces: Sequence[str], only_tcp: bool = False) -> dict[str, str]:
    variables = {}
    if interfaces:
        variables["NCCL_SOCKET_IFNAME"] = variables["GLOO_SOCKET_IFNAME"] = ",".join(interfaces)
        variables["FI_TCP_IFACE"] = variables["FI_SOCKETS_IFACE"] = interfaces[0]
    if only_tcp:
        variables.update(UCX_TLS="tcp,self", FI_PROVIDER="tcp", NCCL_IB_DISABLE="1")
    return variables
