"""Builds timelines by hand. Times are in milliseconds."""

import json


class Trace:
    """Without `says_blocked` it is a file of the first release."""

    def __init__(self, hosts, says_blocked=True, leads=None):
        self.says_blocked, self.leads = says_blocked, leads or {}
        self.events = [{"name": "clock", "ph": "M", "pid": 0, "args": {}}] + [
            {
                "name": "process_name",
                "ph": "M",
                "pid": rank,
                "args": {"name": f"rank {rank} on {h}"},
            }
            for rank, h in enumerate(hosts)
        ]

    def call(self, rank, tensor, begun, agreed, done, blocked=None, queued=0, tid=0, **details):
        args = {"tensor": tensor, "bytes": 4, "queued_us": queued * 1000, "outcome": "done"}
        if self.says_blocked:
            args["blocked_us"] = 1000 * (done - begun if blocked is None else blocked)
        for category, *span in (("wait", begun, agreed), ("transfer", agreed, done)):
            start, end = (1000 * max(0, time + self.leads.get(rank, 0)) for time in span)
            row = {"name": "", "pid": rank, "tid": tid, "ph": "X", "cat": category}
            self.events.append({**row, "ts": start, "dur": end - start, "args": args | details})

    def meet(self, tensor, arrivals, transfer=0, latency=0, **details):
        """A blocking collective of ranks that come at these times. Returns its end."""
        arrivals = arrivals if isinstance(arrivals, dict) else dict(enumerate(arrivals))
        agreed = max(arrivals.values()) + latency
        for rank, arrival in arrivals.items():
            self.call(rank, tensor, arrival, agreed, agreed + transfer, **details)
        return agreed + transfer

    def steps(self, work, tensor="allreduce.gradients", start=0, **details):
        """`work` has, for each step, each rank's time of compute."""
        for times in work:
            start = self.meet(tensor, [start + time for time in times], **details)
        return start

    def text(self):
        return "[\n" + ",\n".join(map(json.dumps, self.events)) + "\n]\n"
