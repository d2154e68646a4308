"""Compute a recorded value: plan it, run the calls that need whole tensors, fill the rest.

A replay first plans a job for the wanted region, and a job for each argument of every `Call` that
the region depends on. It runs these calls in their recorded order, and frees each result after its
last use. It then writes the region chunk by chunk. If planning finds a storage whose parts depend
on one another, stepwise.py computes that storage whole, and planning starts again.
"""

from collections import Counter

import torch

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
from paraminit.tape.replay.caches import Memo, keep_if_summary
from paraminit.tape.replay.execution import Executor
from paraminit.tape.replay.jobs import MIN_SHARED_CHUNK, Job, JobWriter, is_on_device
from paraminit.tape.replay.memory import allocate_argument, distinct, laid_out
from paraminit.tape.replay.planning import Planner, Segment, Tangled
from paraminit.tape.replay.session import Session, current_session
from paraminit.tape.replay.stepwise import Stepwise
from paraminit.tape.replay.upload import BUFFER_BYTES

# The most elements in a chunk that is written straight to its target. This is enough to hide the
# generator's jump to the chunk's start, and few enough to spread over threads.
DIRECT_CHUNK = 1 << 24
# The elements in a chunk that passes through temporaries, which should fit the CPU's cache.
STAGED_CHUNK = 1 << 19


def replay(ref: Ref, out: torch.Tensor, memo: Memo | None = None, *, defer: bool = False) -> None:
    """Write the values of `ref` into `out`, which has its shape.

    With `defer`, `out` may lack them until the `replaying` block ends.
    """
    if not ref.view.numel:
        return
    interrupts.check()
    session = current_session() or Session(1)
    if not session.depth:
        session.reuse.recent.clear()
    session.depth += 1
    try:
        with torch_ops.plain_torch(), torch_settings.keeping_denormals():
            _Replay(session, memo).run(ref, out, defer)
            if memo and (node := memo.take_wanted()):
                evaluate(Ref(node, View.flat(node.numel)), memo)
        if session is not current_session():
            session.upload.finish()
        elif not (defer or out.is_cpu):
            session.upload.flush()
    finally:
        session.depth -= 1


def read_source(source: Source, region: Region, out: torch.Tensor) -> None:
    """Read as `source.read` does, except that `out` may lack the values until `replaying` ends."""
    replay(Ref(External(source), View.contiguous(source.shape).box(region)), out, defer=True)


def evaluate(
    ref: Ref, memo: Memo | None = None, layout: View | None = None, device: torch.device = CPU
) -> torch.Tensor:
    """Return the values of `ref` on `device`, with the strides of `layout` or else of `ref`."""
    argument = Argument(ref, layout or ref.view, device)
    with torch_ops.plain_torch():
        tensor, is_done = allocate_argument(argument)
        if not is_done:
            values = distinct(argument)
            replay(values, tensor.as_strided(values.view.shape, tensor.stride()), memo)
    return tensor


class _Replay:
    """The state of one `replay`. `uses` counts the jobs that have yet to read each call."""

    def __init__(self, session: Session, memo: Memo | None) -> None:
        self.session = session
        self.memo = memo
        self.reuse = session.reuse
        self.planner = Planner(memo.known if memo else self.reuse.kept, gives_up=True)
        self.results: dict[Node, list[torch.Tensor]] = {}
        executor = Executor(self.results, self.reuse, memo.remember if memo else None)
        self.writer = JobWriter(session, executor)
        self.uses: Counter[Node] = Counter()

    def run(self, ref: Ref, out: torch.Tensor, defer: bool) -> None:
        """Plan the replay, run the calls that it needs, and write `ref` into `out`."""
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
            self.writer.to_host(job, out, defer=defer and not (self.memo or job.calls))
        else:
            self.writer.to_device(job, out)
        for call in job.calls:
            self.reuse.keep(call, self.results[call])
        if self.memo:
            self.memo.remember(ref, out)

    def _make_room(self) -> None:
        """Evict the large cached results before other large work begins."""
        # A nested replay keeps the recent results: a source may read its inputs chunk by chunk.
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

    def _plan(self, ref: Ref, strides: tuple[int, ...], dtype: torch.dtype, on_host: bool) -> Job:
        """Plan the job that writes `ref` to memory with these strides, and note its findings."""
        if not ref.view.numel:
            return Job([], False, set())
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
        return Job(chunks, overlapping, calls, needs_caller)

    def _chunk_size(self, segment: Segment, dtype: torch.dtype, on_host: bool) -> int:
        """Return the most elements that one chunk of `segment` may have."""
        source, target = segment.piece
        if not on_host and is_on_device(segment.node):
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

    def _plan_calls(self, job: Job) -> list[tuple[Call, list[Job]]]:
        """Return every call that must run for `job`, with its arguments' jobs, earliest first."""
        planned: dict[Call, list[Job]] = {}
        stack = list(job.calls)
        while stack:
            call = stack.pop()
            if call in planned or call in self.results:
                continue
            self.reuse.note_needed(call)
            self.session.findings.note(_slow_path(call))
            if call.outputs is not None:
                self.results[call] = call.outputs
                self.session.on_call(call, call.outputs)
            elif (cached := self.reuse.kept.get(call)) is not None:
                self.results[call] = cached
            else:
                planned[call] = [self._plan_argument(argument) for argument in call.arguments]
                stack += [needed for job in planned[call] for needed in job.calls]
        return sorted(planned.items(), key=lambda item: item[0].time)

    def _plan_argument(self, argument: Argument) -> Job:
        ref = distinct(argument)
        return self._plan(ref, argument.layout.strides, ref.node.dtype, argument.device == CPU)

    def _call(self, call: Call, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """Run a call with the generator state and the torch settings that were recorded."""
        interrupts.check()
        options = {"generator": call.position.generator(call.device)} if call.position else {}
        with torch_settings.applied(call.settings):
            outputs = call.function(tensors, **options)
        results = [laid_out(*pair) for pair in zip(outputs, call.layouts, strict=True)]
        self.session.on_call(call, results)
        return results

    def _argument(self, argument: Argument, job: Job) -> torch.Tensor:
        """Compute one argument of a call, and release the results that no other job needs."""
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
            tensor, is_done = allocate_argument(argument)
            if device == CPU:
                self.writer.to_host(job, tensor)
            elif not is_done:
                self.writer.to_device(job, tensor)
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


def _slow_path(call: Call) -> str:
    return f"{call.label}: {call.reason}" if call.label else call.reason
