"""Real gloo ranks, forked from a server that has already paid for the imports."""

import multiprocessing.forkserver
import os
import pickle
import socket
import sys
import traceback
from unittest.mock import patch

import torch
import torch.distributed as dist

HAS_GPU = torch.cuda.is_available()  # CUDA does not survive a fork.
CONTEXT = multiprocessing.get_context("spawn" if HAS_GPU else "forkserver")
CONTEXT.set_forkserver_preload(["warm_up"])
TIMEOUT = 600  # DeepSpeed compiles its operations in the first test that needs them.


def start(size, function, *args):
    """Start `function(*args)` in the environment that torchrun gives. Size 0 is no launcher."""
    # Before Python 3.13 the server does not get this process's `sys.path`.
    with patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
        if not HAS_GPU:
            multiprocessing.forkserver.ensure_running()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    started = []
    for rank in range(max(size, 1)):
        launcher = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
        launcher |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        environment = {key: str(value) for key, value in launcher.items()} if size else {}
        receiver, sender = CONTEXT.Pipe(duplex=False)
        process = CONTEXT.Process(target=_work, args=(environment, sender, function, args))
        process.start()
        sender.close()
        started.append((process, receiver))
    return started


def _work(environment, sender, function, args):
    os.environ.update(environment)
    torch.set_num_threads(1)
    try:
        reply = True, function(*args)
    except BaseException:
        reply = False, traceback.format_exc()
    sys.stdout.flush()
    sender.send_bytes(pickle.dumps(reply))


def launch(size, function, *args):
    """Each rank's result. The first failure ends all ranks."""
    started, results = start(size, function, *args), {}
    try:
        while waiting := [receiver for _, receiver in started if receiver not in results]:
            ready = multiprocessing.connection.wait(waiting, TIMEOUT)
            assert ready, "the ranks hang"
            succeeded, results[ready[0]] = pickle.loads(ready[0].recv_bytes())
            assert succeeded, results[ready[0]]
    finally:
        for process, _ in started:
            process.kill()
            process.join()
    return [results[receiver] for _, receiver in started]


def on_ranks(size, function, *args):
    """Like `launch`, inside a gloo process group."""
    return launch(size, _in_group, function, args)


def _in_group(function, args):
    dist.init_process_group("gloo")
    result = function(*args)
    dist.barrier()
    return result
