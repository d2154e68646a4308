"""What a pickled DTensor or ShardedTensor records about the ranks of the job that saved it.

The values are stand-ins for the pickled objects, and `attributes` gives the state of one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from paraminit._compat.torch_dist import pipeline_axis

_DEFAULT_GROUP = "0"


class Ranks(NamedTuple):
    size: int
    """The job had at least this many."""
    is_whole_job: bool
    """Whether it had no more. A pipeline stage's own mesh looks like the mesh of a smaller job."""
    holders: frozenset[int]
    """Ranks that are known to have had a shard or a copy of the tensor."""


def of_dtensor(value: Any, attributes: Callable[[Any], dict[str, Any]]) -> Ranks:
    mesh = attributes(attributes(attributes(value)["_spec"])["mesh"])
    root = attributes(mesh["_root_mesh"]) if mesh.get("_root_mesh") else mesh
    # Files outlive a version of torch, and older ones had the second name.
    ranks = root.get("_flatten_rank_map") or root.get("_flatten_mesh_list") or (0,)
    has_default_group = _DEFAULT_GROUP in root.get("_dim_group_names", ())
    of_root, own = (each.get("_mesh_dim_names") or () for each in (root, mesh))
    is_whole_job = has_default_group or pipeline_axis(of_root, own) is not None
    spans_root = root is mesh or (bool(own) and set(own) == set(of_root))
    return Ranks(max(ranks) + 1, is_whole_job, frozenset(ranks if spans_root else ()))


def of_sharded_tensor(value: Any, attributes: Callable[[Any], dict[str, Any]]) -> Ranks:
    group = attributes(value.parts[-1][2])
    count = group["global_world_size"]
    all_hold_it = group["local_world_size"] == count
    return Ranks(count, True, frozenset(range(count) if all_hold_it else ()))
