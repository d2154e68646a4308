"""Compute a recorded value: plan it, run the calls that need whole tensors, fill the rest."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from paraminit import rng
from paraminit._compat import torch_ops, torch_settings
from paraminit.base import interrupts
from paraminit.base.boxes import Region
from paraminit.base.source import Source
from paraminit.base.views import Piece, View, coalesce
from paraminit.tape.graph import (
    CPU,
    Argument,
    Blank,
    Call,
    Drawn,
    External,
    Literal,
    Node,
    Ref,
    Result,
    Write,
)
from paraminit.tape.replay.caches import Memo, Reuse, keep_if_summary
from paraminit.tape.replay.execution import Executor, Program
from paraminit.tape.replay.planning import Planner, Segment, Tangled
from paraminit.tape.replay.readers import READERS, Readers, has_slow_files, is_worth_handing_over
from paraminit.tape.replay.stepwise import Stepwise
from paraminit.tape.replay.upload import BUFFER_BYTES, Upload

# In elements. Long enough to hide the jump to a chunk's start, short enough to share out.
DIRECT_CHUNK = 1 << 24
# A chunk that passes through temporaries should stay in the cache.
STAGED_CHUNK = 1 << 19
MIN_SHARED_CHUNK = 1 << 17
ALIGNMENT = 64
Blaming = Callable[[], contextlib.AbstractContextManager[None]]


@dataclass
class Findings:
    """Why a replay had to make whole tensors, and whether it read memory that nothing wrote."""

    slow_paths: list[str] = field(default_factory=list)
    unwritten: bool = False

    def note(self, slow_path: str | None) -> None:
        if slow_path and slow_path not in self.slow_paths:
            self.slow_paths.append(slow_path)


class Session:
    """The threads and findings of the replays inside a `replaying` block."""

    def __init__(self, threads: int, readers: Readers | None = None) -> None:
        self.threads, self.readers = threads, readers
        self.pool = ThreadPoolExecutor(threads, "paraminit") if threads > 1 else None
        self.upload = Upload(readers.pool, READERS) if readers else Upload(self.pool, threads)
        self.findings = Findings()
        # Sees the outputs of each call that is run on whole tensors.
        self.on_call: Callable[[Call, list[torch.Tensor]], None] = lambda call, outputs: None
        # Entered around deferred work, so that its errors can name the tensor that it was for.
        self.blaming: Blaming = contextlib.nullcontext
        self.reuse = Reuse()
        self.depth = 0

    def finish_reads(self) -> None:
        """Wait until host memory has the values that were deferred."""
        if self.readers:
            self.readers.finish()

    def take_findings(self) -> Findings:
        findings, self.findings = self.findings, Findings()
        return findings


_session: ContextVar[Session | None] = ContextVar("paraminit_replay", default=None)


@contextlib.contextmanager
def replaying(threads: int) -> Iterator[Session]:
    session = Session(threads, Readers() if has_slow_files() else None)
    token = _session.set(session)
    try:
        yield session
        session.finish_reads()
        session.upload.finish()
    finally:
        _session.reset(token)
        session.reuse = Reuse()
        if session.pool:
            session.pool.shutdown(cancel_futures=True)
        if session.readers:
            session.readers.pool.shutdown(cancel_futures=True)


def is_filling() -> bool:
    """Whether this is inside `replaying`, and so not a read that the script has asked for."""
    return _session.get() is not None


def replay(ref: Ref, out: torch.Tensor, memo: Memo | None = None, *, defer: bool = False) -> None:
    """Write the values of `ref` into `out`, which has its shape.

    With `defer`, `out` may lack them until the `replaying` block ends.
    """
    if not ref.view.numel:
        return
    interrupts.check()
    session = _session.get() or Session(1)
    if not session.depth:
        session.reuse.recent.clear()
    session.depth += 1
    try:
        with torch_ops.plain_torch(), torch_settings.keeping_denormals():
            _Replay(session, memo).run(ref, out, defer)
            if memo and (node := memo.take_wanted()):
                evaluate(Ref(node, View.flat(node.numel)), memo)
        if session is not _session.get():
            session.upload.finish()
        elif not (defer or out.is_cpu):
            session.upload.flush()
    finally:
        session.depth -= 1


def read_source(source: Source, region: Region, out: torch.Tensor) -> None:
    """Like `source.read`, but `out` may lack the values until `replaying` ends."""
    replay(Ref(External(source), View.contiguous(source.shape).box(region)), out, defer=True)


def evaluate(
    ref: Ref, memo: Memo | None = None, layout: View | None = None, device: torch.device = CPU
) -> torch.Tensor:
    """The values of `ref` on `device`, with the strides of `layout`, by default its own."""
    argument = Argument(ref, layout or ref.view, device)
    with torch_ops.plain_torch():
        tensor, is_done = _allocate(argument)
        if not is_done:
            distinct = _distinct(argument)
            replay(distinct, tensor.as_strided(distinct.view.shape, tensor.stride()), memo)
    return tensor


class _Job(NamedTuple):
    """One tensor to fill, in chunks."""

    chunks: list[tuple[Segment, Program]]
    overlapping: bool
    calls: set[Call]
    # A source that it reads replays inputs in this session, or is ordered by this thread's stream.
    needs_caller: bool = False


class _Replay:
    def __init__(self, session: Session, memo: Memo | None) -> None:
        self.session = session
        self.memo = memo
        self.reuse = session.reuse
        self.planner = Planner(memo.known if memo else self.reuse.kept, gives_up=True)
        self.results: dict[Node, list[torch.Tensor]] = {}
        self.executor = Executor(self.results, self.reuse, memo.remember if memo else None)
        self.uses: Counter[Node] = Counter()

    def run(self, ref: Ref, out: torch.Tensor, defer: bool) -> None:
        while True:
            try:
                job = self._plan(ref, out.stride(), out.dtype, out.is_cpu)
                calls = self._plan_calls(job)
                break
            except Tangled as tangled:
                self._compute_whole(tangled.storage)
        for call, jobs in calls:
            self._make_room()
            tensors = [self._argument(*pair) for pair in zip(call.arguments, jobs, strict=True)]
            self.results[call] = self._call(call, tensors)
            if self.memo and not self.session.findings.unwritten:
                keep_if_summary(call, tensors, self.results[call])
            del tensors
        if out.is_cpu:
            self._fill(job, out, defer=defer and not (self.memo or job.calls))
        else:
            self._upload(job, out)
        for call in job.calls:
            self.reuse.keep(call, self.results[call])
        if self.memo:
            self.memo.remember(ref, out)

    def _make_room(self) -> None:
        # A source may read its inputs in turn, chunk by chunk.
        self.reuse.drop_large(spare_recent=self.session.depth > 1)

    def _compute_whole(self, storage: Write) -> None:
        """Compute a storage whose parts depend on one another, and start planning afresh."""
        findings, known, flat = self.session.findings, self.planner.known, View.flat(storage.numel)
        findings.note("its parts were written from one another")
        segments, _ = Planner({}).split(storage, Piece(flat, flat), storage.dtype)
        findings.unwritten |= any(isinstance(segment.node, Blank) for segment in segments)
        self.results.clear()
        self.uses.clear()
        self._make_room()
        values = Stepwise(known, self._copy_out, self._call).compute(storage)
        self.reuse.keep(storage, values)
        self.planner = Planner({**known, storage: values}, gives_up=True)

    def _copy_out(self, argument: Argument) -> torch.Tensor:
        return evaluate(argument.ref, self.memo, argument.layout, argument.device)

    def _plan(self, ref: Ref, strides: tuple[int, ...], dtype: torch.dtype, on_host: bool) -> _Job:
        if not ref.view.numel:
            return _Job([], False, set())
        piece = Piece(*coalesce(ref.view, View(ref.view.shape, strides)))
        segments, overlapping = self.planner.split(ref.node, piece, dtype)
        chunks = [
            (chunk, self.planner.program(chunk.operands) if chunk.operands else {})
            for segment in segments
            for chunk in segment.chunks(self._chunk_size(segment, dtype, on_host))
        ]
        nodes = {segment.node for segment in segments}
        nodes.update(part.node for _, tasks in chunks for task in tasks.values() for part in task)
        self.session.findings.unwritten |= any(isinstance(node, Blank) for node in nodes)
        for source in (node.source for node in nodes if isinstance(node, External)):
            self.session.findings.note(source.slow_path)
        for why in (node.why_early for node in nodes if isinstance(node, Literal)):
            self.session.findings.note(why and f"an input was computed early, for {why}")
        calls = {node.call for node in nodes if isinstance(node, Result)}
        self.uses.update(calls)
        if self.memo:
            self.memo.note_effort(task for _, tasks in chunks for task in tasks)
        sources = (node for node in nodes if isinstance(node, External))
        needs_caller = any(not (node.source.is_thread_safe and node.is_on_host) for node in sources)
        return _Job(chunks, overlapping, calls, needs_caller)

    def _chunk_size(self, segment: Segment, dtype: torch.dtype, on_host: bool) -> int:
        source, target = segment.piece
        if not on_host and _is_on_device(segment.node):
            return source.numel
        if not on_host:
            is_direct = not segment.operands and source.strides[-1] == 1
            return BUFFER_BYTES // dtype.itemsize if is_direct else STAGED_CHUNK
        if isinstance(segment.node, External):
            return source.numel  # a source bounds its own memory
        if segment.operands:
            return STAGED_CHUNK
        if isinstance(segment.node, Drawn) and (source.strides[-1], target.strides[-1]) != (1, 1):
            return STAGED_CHUNK
        return min(max(-(-source.numel // self.session.threads), MIN_SHARED_CHUNK), DIRECT_CHUNK)

    def _plan_calls(self, job: _Job) -> list[tuple[Call, list[_Job]]]:
        """Every call that the job needs, with the jobs for its arguments, earliest first."""
        planned: dict[Call, list[_Job]] = {}
        todo = list(job.calls)
        while todo:
            call = todo.pop()
            if call in planned or call in self.results:
                continue
            self.reuse.note_needed(call)
            self.session.findings.note(_slow_path(call))
            if call.outputs is not None:
                self.results[call] = call.outputs
                self.session.on_call(call, call.outputs)
            elif (kept := self.reuse.kept.get(call)) is not None:
                self.results[call] = kept
            else:
                planned[call] = [self._plan_argument(argument) for argument in call.arguments]
                todo += [needed for job in planned[call] for needed in job.calls]
        return sorted(planned.items(), key=lambda item: item[0].time)

    def _plan_argument(self, argument: Argument) -> _Job:
        ref = _distinct(argument)
        return self._plan(ref, argument.layout.strides, ref.node.dtype, argument.device == CPU)

    def _call(self, call: Call, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        interrupts.check()
        options = {"generator": call.position.generator(call.device)} if call.position else {}
        with torch_settings.applied(call.settings):
            outputs = call.function(tensors, **options)
        results = [_laid_out(*pair) for pair in zip(outputs, call.layouts, strict=True)]
        self.session.on_call(call, results)
        return results

    def _argument(self, argument: Argument, job: _Job) -> torch.Tensor:
        (node, view), layout, device = argument
        wanted = {call for call in job.calls if self.reuse.wants(call, self.results[call])}
        unshared = {
            call for call in job.calls - wanted if self.uses[call] == 1 and not call.outputs
        }
        is_ready = isinstance(node, Result) and node.call.device == device and view == layout
        if isinstance(node, Result) and is_ready and job.calls == unshared == {node.call}:
            # An earlier call's output that has no other reader needs no copy.
            tensor = view.on(self.results[node.call][node.index])
        else:
            tensor, is_done = _allocate(argument)
            if device == CPU:
                self._fill(job, tensor)
            elif not is_done:
                self._upload(job, tensor)
                self.session.upload.flush()
        if self.memo:
            self.memo.remember(argument.ref, tensor)
        for call in job.calls:
            self.uses[call] -= 1
            if not self.uses[call]:
                outputs = self.results.pop(call)
                if call in wanted:
                    self.reuse.keep(call, outputs)
        return tensor

    def _fill(self, job: _Job, out: torch.Tensor, *, defer: bool = False) -> None:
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

    def _fill_now(self, job: _Job, out: torch.Tensor) -> None:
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

    def _upload(self, job: _Job, out: torch.Tensor) -> None:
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
            if _is_on_device(segment.node):
                upload.flush()  # earlier segments may overlap this one
                make(segment, program, target)
            elif job.needs_caller:
                # Its source may upload inputs of its own, which would send a buffer half filled.
                values = torch.empty(target.shape, dtype=target.dtype, device=CPU)
                make(segment, program, values)
                upload.write(target, functools.partial(torch.Tensor.copy_, other=values), now=True)
            else:
                upload.write(target, functools.partial(make, segment, program), now=now)


def _slow_path(call: Call) -> str:
    return f"{call.label}: {call.reason}" if call.label else call.reason


def _is_on_device(node: Node) -> bool:
    if isinstance(node, Result):
        return node.call.device != CPU
    return isinstance(node, External) and not node.is_on_host


def _allocate(argument: Argument) -> tuple[torch.Tensor, bool]:
    """Memory for an argument, and whether it has its values: a device makes a constant itself."""
    (node, _), layout, device = argument
    if device == CPU:
        return allocate_host(layout, node.dtype), False
    offset = layout.offset % max(ALIGNMENT // node.dtype.itemsize, 1)
    flat = torch.empty(layout.end - layout.offset + offset, dtype=node.dtype, device=device)
    if is_constant := isinstance(node, Literal) and node.numel == 1:
        flat.fill_(node.values.item())  # type: ignore[attr-defined]
    return flat.as_strided(*layout[:2], offset), is_constant


def allocate_host(layout: View, dtype: torch.dtype) -> torch.Tensor:
    """Memory with the strides and alignment of `layout`, which BLAS results can depend on."""
    offset = layout.offset % max(ALIGNMENT // dtype.itemsize, 1)
    storage = rng.allocate((layout.end - layout.offset + offset) * dtype.itemsize)
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, offset, *layout[:2])


def _distinct(argument: Argument) -> Ref:
    """The argument without the repeats that its layout broadcasts."""
    (node, view), layout, _ = argument
    return Ref(node, view._replace(shape=layout.unexpanded().shape))


def _laid_out(tensor: torch.Tensor, layout: View) -> torch.Tensor:
    """A tensor on which `layout.on` finds the values of `tensor`."""
    actual = View.of(tensor)
    strides = zip(actual.shape, actual.strides, layout.strides, strict=False)
    if actual.shape != layout.shape or any(n > 1 and a != b for n, a, b in strides if actual.numel):
        raise RuntimeError(
            f"An operator gave shape {actual.shape} and strides {actual.strides} where a trial "
            f"promised {layout.shape} and {layout.strides}. Call it outside InitContext."
        )
    if tensor.stride() == layout.strides and not layout.offset:
        return tensor
    flat = torch.zeros(layout.end, dtype=tensor.dtype, device=tensor.device)
    layout.on(flat).copy_(tensor)
    return flat
