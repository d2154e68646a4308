"""Share out the chunks of one tensor among the workers, the readers and the upload."""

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
from paraminit.tape.replay.session import Blaming, Session

MIN_SHARED_CHUNK = 1 << 17


class Job(NamedTuple):
    """One tensor to fill, in chunks."""

    chunks: list[tuple[Segment, Program]]
    overlapping: bool
    calls: set[Call]
    # A source that it reads replays inputs in this session, or is ordered by this thread's stream.
    needs_caller: bool = False


class JobWriter:
    def __init__(self, session: Session, executor: Executor) -> None:
        self.session, self.executor = session, executor

    def to_host(self, job: Job, out: torch.Tensor, *, defer: bool = False) -> None:
        readers = None if job.overlapping or job.needs_caller else self.session.readers
        reads = [s for s, _ in job.chunks if isinstance(s.node, External)] if readers else []
        if readers is None or not reads or not is_worth_handing_over(out, defer=defer):
            self._fill_now(job, out)
            return
        readers.submit(reads, out.dtype, functools.partial(self._read, self.session.blaming, out))
        others = [chunk for chunk in job.chunks if not isinstance(chunk[0].node, External)]
        self._fill_now(job._replace(chunks=others), out)
        if not defer:
            readers.finish()

    def _read(self, blaming: Blaming, out: torch.Tensor, segment: Segment) -> None:
        with blaming():
            self._write_on_worker(segment, {}, out)

    def _fill_now(self, job: Job, out: torch.Tensor) -> None:
        pool = self.session.pool
        # Only this thread's stream is ordered with a device's results.
        is_serial = job.overlapping or any(call.device != CPU for call in job.calls)
        if pool is None or is_serial or out.numel() <= MIN_SHARED_CHUNK:
            for segment, program in job.chunks:
                interrupts.check()
                self.executor.write(segment, program, out)
            return
        # Sources stay on this thread, from which their own replays can use the pool.
        here = [chunk for chunk in job.chunks if isinstance(chunk[0].node, External)]
        away = [chunk for chunk in job.chunks if not isinstance(chunk[0].node, External)]
        futures = [pool.submit(self._write_on_worker, *chunk, out) for chunk in away]
        for segment, program in here:
            self.executor.write(segment, program, out)
        for future in wait(futures).done:
            future.result()

    def _write_on_worker(self, segment: Segment, program: Program, out: torch.Tensor) -> None:
        with torch_ops.plain_torch():
            self.executor.write(segment, program, out)

    def to_device(self, job: Job, out: torch.Tensor) -> None:
        """Values are made and cast on the host, so that no device's rounding can differ."""
        upload, blaming = self.session.upload, self.session.blaming

        def make(segment: Segment, program: Program, staged: torch.Tensor) -> None:
            with blaming():
                self.executor.make(segment, program, staged)

        # Work that waits for a thread would keep the calls' whole tensors alive.
        now = bool(job.calls)
        for segment, program in job.chunks:
            interrupts.check()
            target = segment.piece.target.on(out)
            if is_on_device(segment.node):
                upload.flush()  # earlier segments may overlap this one
                make(segment, program, target)
            elif job.needs_caller:
                # Its source may upload inputs of its own, which would send a buffer half filled.
                values = torch.empty(target.shape, dtype=target.dtype, device=CPU)
                make(segment, program, values)
                upload.write(target, functools.partial(torch.Tensor.copy_, other=values), now=True)
            else:
                upload.write(target, functools.partial(make, segment, program), now=now)


def is_on_device(node: Node) -> bool:
    if isinstance(node, Result):
        return node.call.device != CPU
    return isinstance(node, External) and not node.is_on_host
