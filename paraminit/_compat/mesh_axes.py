"""torch gives a mesh's axes no roles, so a pipeline shows only in the names that users choose."""

import re
from collections.abc import Sequence

_PIPELINE = re.compile(r"(^|_)pp($|_)|pipe|stage", re.IGNORECASE)


def pipeline_axis(of_root: Sequence[str] | None, of_tensor: Sequence[str] | None) -> str | None:
    """The root mesh's axis that runs across the stages, which a tensor's own mesh never has."""
    others = (name for name in of_root or () if name not in (of_tensor or ()))
    return next(filter(_PIPELINE.search, others), None)
