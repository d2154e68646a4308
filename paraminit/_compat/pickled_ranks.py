"""Read from a pickled DTensor or ShardedTensor which ranks the job that saved it had.

Each `value` is a stand-in for a pickled object, and `attributes` returns a stand-in's state.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from paraminit._compat.torch_dist import pipeline_axis

_DEFAULT_GROUP = "0"


class Ranks(NamedTuple):
    """What one pickled tensor shows about the ranks of the job that saved it."""

    size: int
    """The job had at least this many ranks."""
    is_whole_job: bool
    """Whether `size` is exact. A pipeline stage's mesh looks like the mesh of a smaller job."""
    holders: frozenset[int]
    """Ranks that are known to have had a shard or a copy of the tensor."""


def of_dtensor(value: Any, attributes: Callable[[Any], dict[str, Any]]) -> Ranks:
    mesh = attributes(attributes(attributes(value)["_spec"])["mesh"])
    root = attributes(mesh["_root_mesh"]) if mesh.get("_root_mesh") else mesh
    # Older releases of torch used the second name, and their files must still open.
    ranks = root.get("_flatten_rank_map") or root.get("_flatten_mesh_list") or (0,)
    has_default_group = _DEFAULT_GROUP in root.get("_dim_group_names", ())
    root_axes, mesh_axes = (m.get("_mesh_dim_names") or () for m in (root, mesh))
    is_whole_job = has_default_group or pipeline_axis(root_axes, mesh_axes) is not None
    spans_root = root is mesh or (bool(mesh_axes) and set(mesh_axes) == set(root_axes))
    return Ranks(max(ranks) + 1, is_whole_job, frozenset(ranks if spans_root else ()))


def of_sharded_tensor(value: Any, attributes: Callable[[Any], dict[str, Any]]) -> Ranks:
    group = attributes(value.parts[-1][2])
    count = group["global_world_size"]
    all_hold_it = group["local_world_size"] == count
    return Ranks(count, True, frozenset(range(count) if all_hold_it else ()))
