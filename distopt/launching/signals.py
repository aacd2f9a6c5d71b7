"""What a launcher does with the signals that it gets."""

import os
import signal
import threading
import time
from collections.abc import Callable

ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
PASSED_ON = (*ENDING, signal.SIGUSR1)
CLOSING_SECONDS = 5

_ECHO_SECONDS = 1.0


class Signals:
    """The first signal to end is the ranks' to handle. A second ends the job anyway."""

    def __init__(self, send: Callable[[int], object], end_job: Callable[[], object]) -> None:
        """Both are called in a handler, since the launcher may be waiting for its reader."""
        self.status = 0  # that a shell would report for the first
        self._send, self._end_job, self._first_at = send, end_job, 0.0

    def listen(self) -> None:
        for number in PASSED_ON:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, lambda number, _: self._take(number))

    def _take(self, number: int) -> None:
        if number not in ENDING:
            self._send(number)
        elif not self.status:
            self.status, self._first_at = 128 + number, time.monotonic()
            # mpirun dies of the other two without telling the ranks.
            self._send(signal.SIGINT if number == signal.SIGINT else signal.SIGTERM)
        # `timeout` signals its child and then their group, and systemd may add SIGHUP.
        elif number == signal.SIGINT or time.monotonic() > self._first_at + _ECHO_SECONDS:
            self._end_job()
            last_resort = threading.Timer(CLOSING_SECONDS + 2, os._exit, [self.status])
            last_resort.daemon = True
            last_resort.start()
