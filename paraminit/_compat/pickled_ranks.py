"""What a pickled DTensor or ShardedTensor records about the ranks of the job that saved it.

The values are stand-ins for the pickled objects, and `attributes` gives the state of one.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

_DEFAULT_GROUP = "0"
_PIPELINE_AXIS = re.compile(r"pp|pipe.*|stages?", re.IGNORECASE)


class Ranks(NamedTuple):
    size: int
    """The job had at least this many."""
    is_whole_job: bool
    """Whether it had no more. A pipeline stage's own mesh looks like the mesh of a smaller job."""
    all_hold_it: bool
    """Whether each of these ranks had a shard or a copy of the tensor."""


def of_dtensor(value: Any, attributes: Callable[[Any], dict[str, Any]]) -> Ranks:
    mesh = attributes(attributes(attributes(value)["_spec"])["mesh"])
    root = attributes(mesh["_root_mesh"]) if mesh.get("_root_mesh") else mesh
    # Files outlive a version of torch, and older ones had the second name.
    ranks = root.get("_flatten_rank_map") or root.get("_flatten_mesh_list") or (0,)
    has_default_group = _DEFAULT_GROUP in root.get("_dim_group_names", ())
    has_stages = any(map(_PIPELINE_AXIS.fullmatch, root.get("_mesh_dim_names") or ()))
    return Ranks(max(ranks) + 1, has_default_group or has_stages, root is mesh)


def of_sharded_tensor(value: Any, attributes: Callable[[Any], dict[str, Any]]) -> Ranks:
    group = attributes(value.parts[-1][2])
    count = group["global_world_size"]
    return Ranks(count, True, group["local_world_size"] == count)
