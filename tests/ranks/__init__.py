"""Run a function on real ranks.

Each rank is a new process, forked from a server that has the slow imports behind it, so a test
starts in a fraction of a second and inherits no state from the test before.
"""

import multiprocessing
import multiprocessing.connection
import os
import pickle
import socket
import time
import traceback

import torch
import torch.distributed as dist

PRELOAD = ["deepspeed", "peft", "tests.preload"]
# CUDA does not survive a fork.
CONTEXT = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
multiprocessing.set_forkserver_preload(PRELOAD)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_ranks(world_size, function, *args, backend="gloo", timeout=300, context=CONTEXT, **kwargs):
    """Call a module-level `function` on every rank, and return the results in rank order.

    The environment is torchrun's. With `backend=None` no process group is started.
    """
    port = free_port()
    pipes, processes = [], []
    for rank in range(world_size):
        ours, theirs = context.Pipe(duplex=False)
        call = pickle.dumps((function, args, kwargs))
        process = context.Process(
            target=_rank_main, args=(theirs, rank, world_size, port, backend, call)
        )
        process.start()
        theirs.close()
        pipes.append(ours)
        processes.append(process)
    try:
        return _collect(pipes, timeout)
    finally:
        for process in processes:
            process.kill()
            process.join()


def run_cases(world_size, make_cases, *args, run=run_ranks, **options):
    """Run the functions of the dict `make_cases(*args)` on one set of ranks, to share their start.

    Returns each one's error, or None. The ranks are started anew after an error.
    """
    outcomes = dict.fromkeys(names := list(make_cases(*args)))
    while names:
        try:
            run(world_size, _run_cases, names, make_cases, args, **options)
            break
        except AssertionError as error:
            failed = next((name for name in names if f"in case {name!r}" in str(error)), None)
            if failed is None:
                raise
            outcomes[failed], names = str(error), names[names.index(failed) + 1 :]
    return outcomes


def _run_cases(names, make_cases, args):
    cases = make_cases(*args)
    for name in names:
        try:
            cases[name]()
            dist.barrier()
        except BaseException as error:
            raise AssertionError(f"in case {name!r}") from error


def _collect(pipes, timeout):
    results, deadline = {}, time.monotonic() + timeout
    while waiting := [pipe for rank, pipe in enumerate(pipes) if rank not in results]:
        ready = multiprocessing.connection.wait(waiting, max(deadline - time.monotonic(), 0))
        assert ready, f"ranks {[pipes.index(pipe) for pipe in waiting]} hung"
        for pipe in ready:
            rank = pipes.index(pipe)
            try:
                ok, results[rank] = pickle.loads(pipe.recv_bytes())
            except EOFError:
                raise AssertionError(f"rank {rank} died") from None
            assert ok, f"rank {rank} failed:\n{results[rank]}"
    return [results[rank] for rank in range(len(pipes))]


def _rank_main(pipe, rank, world_size, port, backend, call):
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(world_size),
        LOCAL_WORLD_SIZE=str(world_size),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
    )
    torch.set_num_threads(1)
    try:
        function, args, kwargs = pickle.loads(call)
        if backend:
            dist.init_process_group(backend)
        message = pickle.dumps((True, function(*args, **kwargs)))
    except BaseException:
        message = pickle.dumps((False, traceback.format_exc()))
    pipe.send_bytes(message)
    # Leaving now would close connections that slower ranks still read from.
    multiprocessing.parent_process().join()
