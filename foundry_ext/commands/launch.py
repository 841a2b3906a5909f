"""`train --nproc N`: start a machine's ranks, pass signals on to them, and wait for their save.

Composer's launcher kills its ranks 30 seconds after SIGTERM or Ctrl-C, and dies of any other signal.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence

from foundry_ext.errors import ConfigError

_PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_SECONDS_AFTER_A_FAILURE = 30.0  # for the other ranks to end by themselves


def launch(command: Sequence[str], count: int) -> int:
    """Returns the exit status of the first rank to fail, or 0. Only the first rank's output is shown live."""
    environments = _environments(count)
    ranks: list[subprocess.Popen[bytes]] = []

    def pass_on(number: int, frame: object = None) -> None:
        for rank in ranks:
            rank.send_signal(number)

    with contextlib.ExitStack() as stack:
        for number in _PASSED_ON:
            if not (number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN):  # nohup
                stack.callback(signal.signal, number, signal.signal(number, pass_on))
        outputs = [None, *(stack.enter_context(tempfile.TemporaryFile()) for _ in range(count - 1))]
        for environment, output in zip(environments, outputs, strict=True):
            ranks.append(subprocess.Popen(command, env=environment, stdout=output, stderr=output))
            stack.callback(ranks[-1].wait)
            stack.callback(ranks[-1].kill)

        while not any(codes := [rank.poll() for rank in ranks]) and None in codes:
            time.sleep(0.1)
        if not any(codes):
            return 0
        first = next(index for index, code in enumerate(codes) if code)
        pass_on(signal.SIGTERM)
        deadline = time.monotonic() + _SECONDS_AFTER_A_FAILURE
        while any(rank.poll() is None for rank in ranks) and time.monotonic() < deadline:
            time.sleep(0.1)

        code = ranks[first].returncode
        if code - 128 not in _PASSED_ON:  # which would mean that it saved and stopped
            with contextlib.suppress(OSError):
                print(f"Rank {environments[first]['RANK']} ended with exit code {code}.", file=sys.stderr)
                if (output := outputs[first]) is not None:
                    output.seek(0)
                    print(output.read().decode(errors="replace"), end="", file=sys.stderr)
        return code if code > 0 else 128 - code


def _environments(count: int) -> list[dict[str, str]]:
    """As from Composer's launcher, which also takes the place of a machine among several from these names."""
    if count < 1 or "LOCAL_RANK" in os.environ:
        raise ConfigError("--nproc takes 1 or more, and can't be used under another launcher.")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    alone = {"NODE_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    shared = {"WORLD_SIZE": str(count), **os.environ}
    if shared["WORLD_SIZE"] != str(count) and (unset := [name for name in alone if name not in shared]):
        raise ConfigError(
            f"WORLD_SIZE is not --nproc, so there are several machines. Set {', '.join(unset)}."
        )
    shared = {**alone, **shared, "LOCAL_WORLD_SIZE": str(count), "PYTHONUNBUFFERED": "1"}
    base = int(shared["NODE_RANK"]) * count
    return [{**shared, "RANK": str(base + index), "LOCAL_RANK": str(index)} for index in range(count)]
