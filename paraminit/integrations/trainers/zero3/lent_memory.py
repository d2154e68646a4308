"""Notice a write to the copy that a ZeRO-3 script gets when it asks for a parameter's memory.

NumPy, DLPack and raw addresses bypass torch, so nothing sees such a write as it happens. The copy's
bytes are compared instead: when the script drops the copy, or when the parameter is partitioned.
"""

import weakref
import zlib

import numpy as np
import torch

from paraminit._compat import frames, torch_ops
from paraminit.base.raw import as_bytes


class Loan:
    """One copy that was lent to the script. Its memory is freed when the script drops it."""

    def __init__(self) -> None:
        self.site = frames.user_site()
        self._bytes: np.ndarray | None = None
        self._checksum, self._was_written = 0, False

    def lend(self, values: torch.Tensor) -> torch.Tensor:
        """Return `values` on a storage that notifies this loan when it is freed."""
        with torch_ops.plain_torch():
            self._bytes = as_bytes(values.contiguous()).numpy()
            self._checksum = zlib.crc32(self._bytes.data)
            lent = self._bytes.view()
            weakref.finalize(lent, self._end).atexit = False
            return torch.from_numpy(lent).view(values.dtype).view(values.shape)

    def was_written(self) -> bool:
        """Return whether the copy's bytes have changed since they were lent."""
        if (memory := self._bytes) is None:
            return self._was_written
        return zlib.crc32(memory.data) != self._checksum

    def _end(self) -> None:
        self._was_written, self._bytes = self.was_written(), None
