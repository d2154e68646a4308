"""Run the chunks of one tensor on the worker threads, the reader threads or the upload."""

import functools
from concurrent.futures import wait
from typing import NamedTuple

import torch

from paraminit._compat import torch_ops
from paraminit.base import interrupts
from paraminit.tape.graph import (
    CPU,
    Call,
    External,
    Node,
    Result,
)
from paraminit.tape.replay.execution import Executor, Program
from paraminit.tape.replay.planning import Segment
from paraminit.tape.replay.readers import is_worth_handing_over
from paraminit.tape.replay.session import NamingErrors, Session

MIN_SHARED_CHUNK = 1 << 17


class Job(NamedTuple):
    """The work that fills one tensor.

    If `overlapping`, the chunks must be written in order. The `calls` must have run beforehand.
    """

    chunks: list[tuple[Segment, Program]]
    overlapping: bool
    calls: set[Call]
    # Whether a source must be read on the calling thread, because the source replays its inputs in
    # this `Session`, or is ordered by this thread's stream.
    needs_caller: bool = False


class JobWriter:
    """Writes jobs to host or device memory, with the threads of a session."""

    def __init__(self, session: Session, executor: Executor) -> None:
        self.session, self.executor = session, executor

    def to_host(self, job: Job, out: torch.Tensor, *, defer: bool = False) -> None:
        """Write a job into `out`. With `defer`, reads of slow files may finish after the return."""
        readers = None if job.overlapping or job.needs_caller else self.session.readers
        reads = [s for s, _ in job.chunks if isinstance(s.node, External)] if readers else []
        if readers is None or not reads or not is_worth_handing_over(out, defer=defer):
            self._fill_now(job, out)
            return
        readers.submit(
            reads, out.dtype, functools.partial(self._read, self.session.naming_errors, out)
        )
        others = [chunk for chunk in job.chunks if not isinstance(chunk[0].node, External)]
        self._fill_now(job._replace(chunks=others), out)
        if not defer:
            readers.finish()

    def _read(self, naming_errors: NamingErrors, out: torch.Tensor, segment: Segment) -> None:
        with naming_errors():
            self._write_on_worker(segment, {}, out)

    def _fill_now(self, job: Job, out: torch.Tensor) -> None:
        """Write all the chunks, on the worker threads if that pays, and wait for them."""
        pool = self.session.pool
        # Results on a device can be read safely only on this thread's stream.
        is_serial = job.overlapping or any(call.device != CPU for call in job.calls)
        if pool is None or is_serial or out.numel() <= MIN_SHARED_CHUNK:
            for segment, program in job.chunks:
                interrupts.check()
                self.executor.write(segment, program, out)
            return
        # Sources are read on this thread, so that their own replays can use the pool.
        source_chunks = [chunk for chunk in job.chunks if isinstance(chunk[0].node, External)]
        worker_chunks = [chunk for chunk in job.chunks if not isinstance(chunk[0].node, External)]
        futures = [pool.submit(self._write_on_worker, *chunk, out) for chunk in worker_chunks]
        for segment, program in source_chunks:
            self.executor.write(segment, program, out)
        for future in wait(futures).done:
            future.result()

    def _write_on_worker(self, segment: Segment, program: Program, out: torch.Tensor) -> None:
        with torch_ops.plain_torch():
            self.executor.write(segment, program, out)

    def to_device(self, job: Job, out: torch.Tensor) -> None:
        """Upload a job to `out`. Values are cast on the host, since devices may round otherwise."""
        upload, naming_errors = self.session.upload, self.session.naming_errors

        def make(segment: Segment, program: Program, staged: torch.Tensor) -> None:
            with naming_errors():
                self.executor.make(segment, program, staged)

        # Compute at once if the job reads calls: queued work would keep their whole tensors alive.
        now = bool(job.calls)
        for segment, program in job.chunks:
            interrupts.check()
            target = segment.piece.target.on(out)
            if is_on_device(segment.node):
                upload.flush()  # earlier segments may overlap this one
                make(segment, program, target)
            elif job.needs_caller:
                # The source may upload its own inputs, which would send a half-filled buffer. So
                # compute the values before taking a buffer.
                values = torch.empty(target.shape, dtype=target.dtype, device=CPU)
                make(segment, program, values)
                upload.write(target, functools.partial(torch.Tensor.copy_, other=values), now=True)
            else:
                upload.write(target, functools.partial(make, segment, program), now=now)


def is_on_device(node: Node) -> bool:
    """Return whether the node's values are produced on an accelerator, and need no upload."""
    if isinstance(node, Result):
        return node.call.device != CPU
    return isinstance(node, External) and not node.is_on_host
