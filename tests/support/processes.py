"""Real processes that start at once, forked from a server that has already imported the libraries."""

import multiprocessing
import multiprocessing.connection
import os
import pickle
import socket
import time
import traceback

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.support.preload"])


def start_process(function, *args, env=None):
    """Run `function(*args)` in a new process, with this one's environment and folder, and return it."""
    process = _context.Process(
        target=_enter, args=({**os.environ, **(env or {})}, os.getcwd(), function, args)
    )
    process.start()
    return process


def run_ranks(function, world_size, *args, env=None, timeout=600):
    """Run `function(*args)` as each rank, as Composer's launcher would, and return their results."""
    pipes = [_context.Pipe(duplex=False) for _ in range(world_size)]
    processes = [
        start_process(_report, sender, function, args, env={**rank_env, **(env or {})})
        for (_, sender), rank_env in zip(pipes, rank_environments(world_size), strict=True)
    ]
    waiting = {receiver: rank for rank, (receiver, _) in enumerate(pipes)}
    for _, sender in pipes:
        sender.close()
    results, deadline = [None] * world_size, time.monotonic() + timeout
    try:
        while waiting:
            ready = multiprocessing.connection.wait(list(waiting), max(deadline - time.monotonic(), 0))
            assert ready, f"ranks {sorted(waiting.values())} are still running after {timeout} s"
            for receiver in ready:
                rank = waiting.pop(receiver)
                try:
                    failure, results[rank] = pickle.loads(receiver.recv_bytes())
                except EOFError:
                    failure = "it died without a result"
                assert failure is None, f"rank {rank} failed: {failure}"
        for process in processes:
            process.join(10)
    finally:
        for process in processes:
            process.kill()
            process.join()
    return results


def rank_environments(world_size):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"WORLD_SIZE": world_size, "LOCAL_WORLD_SIZE": world_size, "NODE_RANK": 0, "MASTER_PORT": port}
    return [
        {
            "MASTER_ADDR": "127.0.0.1",
            **{k: str(v) for k, v in {**shared, "RANK": rank, "LOCAL_RANK": rank}.items()},
        }
        for rank in range(world_size)
    ]


def _enter(environment, folder, function, args):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    multiprocessing.set_start_method("fork", force=True)  # as in a fresh interpreter, for loader workers
    function(*args)


def _report(sender, function, args):
    try:
        outcome = (None, function(*args))
    except BaseException:
        outcome = (traceback.format_exc(), None)
    # Plain pickle copies tensors; the connection's own would share memory with a process that is ending.
    sender.send_bytes(pickle.dumps(outcome))
