"""Name the file that makes a checkpoint unreadable, where the stock code would load it.

Some files are read by one rank alone. If the stock code failed on one of those, the other ranks
would wait in their next collective. So those files are checked first, and all ranks raise together.
"""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from paraminit.errors import WeightsError
from paraminit.integrations.trainers import handover
from paraminit.integrations.trainers.checkpoint_folders import is_cut_archive, why_unfinished
from paraminit.ranks.peers import Peers
from paraminit.weights.checkpoint import load_error

_ADVICE = "Copy the file again, or resume from an earlier checkpoint."
NO_STATE = (
    "and no optimizer's state that another engine saved. Resume from a whole checkpoint. To start "
    "a new optimizer from these weights, load them as a model, and do not resume."
)


def check_together(folder: Path, files: Iterable[Path], cause: str | None = None) -> None:
    """Raise on all ranks if any rank has a `cause`, or a truncated file among its `files`.

    All ranks must call it. `files` are files of `torch.save`.
    """
    if cut := next((file for file in files if file.is_file() and is_cut_archive(file)), None):
        cause = f"{cut.name} is cut short. {_ADVICE}"
    if peers := Peers(handover.world()):
        cause = next(iter(peers.gather(cause).values()), None)
    if cause:
        raise load_error(folder, cause)


@contextlib.contextmanager
def naming_files(folder: Path) -> Iterator[None]:
    """If the `with` block fails and `folder` has a truncated file, raise an error that names it.

    The errors of `torch.load` and of safetensors do not say which file is truncated.
    """
    try:
        yield
    except WeightsError:
        raise
    except Exception as error:
        cause = why_unfinished(folder, [folder]) if folder.is_dir() else None
        if cause is None or not cause.endswith("cut short"):
            raise
        raise load_error(folder, f"{cause}. {_ADVICE}") from error
