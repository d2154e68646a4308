"""The threads, buffers and findings that the replays of one fill share."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch

from paraminit.tape.graph import (
    Call,
)
from paraminit.tape.replay.caches import Reuse
from paraminit.tape.replay.readers import READERS, Readers, has_slow_files
from paraminit.tape.replay.upload import Upload

NamingErrors = Callable[[], contextlib.AbstractContextManager[None]]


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
        # A hook that gets the outputs of each call that is run on whole tensors.
        self.on_call: Callable[[Call, list[torch.Tensor]], None] = lambda call, outputs: None
        # A context manager for deferred work, so that its errors can name the tensor being filled.
        self.naming_errors: NamingErrors = contextlib.nullcontext
        self.reuse = Reuse()
        self.depth = 0

    def finish_reads(self) -> None:
        """Wait until host memory has the values that were deferred."""
        if self.readers:
            self.readers.finish()

    def take_findings(self) -> Findings:
        """Return the findings so far, and start new findings for the next tensor."""
        findings, self.findings = self.findings, Findings()
        return findings


_session: ContextVar[Session | None] = ContextVar("paraminit_replay", default=None)


@contextlib.contextmanager
def replaying(threads: int) -> Iterator[Session]:
    """Make the replays in this `with` block share a session. Its end waits for deferred work."""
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
    """Return whether this is inside `replaying`, and so not a read that the script asked for."""
    return _session.get() is not None


def current_session() -> Session | None:
    return _session.get()
