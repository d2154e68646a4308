"""Record what code does to tensors, and later compute any region of the results.

While a recording is open, each new tensor is a placeholder: it has a shape, strides, a dtype and a
device, but no memory. Each write to a placeholder adds a node to a graph, the tape. After sharding,
a replay follows this rank's shard back through the graph and computes only that part.

Read the code in this order:

- graph.py: the nodes. Each stands for the contents of one storage at one moment.
- tensor/: the `Placeholder` class, and the `Cell` that takes the place of its storage.
- rules/: which nodes each operator adds to the graph.
- capture/: intercepts operators, and either applies their rule or runs them at once.
- replay/: computes a region of a node's values into real memory.
- history.py: a recorded value as a `Source`, and the steps behind it, which ranks compare.
- lifecycle.py: what the other folders do with placeholders: keep them lazy, move and fill them.

The remaining files have one special job each. provenance.py compares recorded values, redrawing.py
changes their random draws, four_bit.py quantizes by region, and current.py has the per-thread
state.

Terms used throughout:

- A placeholder is "pending" until its values have been computed, which is called filling it.
- To "settle" a placeholder is to fill it and turn it into an ordinary tensor, as the same object.
- An "early fill" computes a whole tensor before `materialize`, because some code needs its memory.
- A "bound" placeholder will be filled on an accelerator, but gets the values of the CPU's kernels.
- A `block` of type `Tape` is the tape of this thread's `InitContext` block, or None outside it.

The tape never communicates, and never decides what a rank holds. It does recognise calls from
torch.distributed, to record which tensor a shard was cut from.
"""

# ruff: noqa: F401
from paraminit.tape.capture.recorder import is_recording, record
from paraminit.tape.capture.recutting import is_shard_of, recut
from paraminit.tape.history import (
    History,
    Origin,
    Recording,
    copies_of,
    is_drawn_after_sharding,
    source_of,
)
from paraminit.tape.lifecycle import (
    Staging,
    bound_copy,
    follow_move,
    from_source,
    is_bound,
    keep_lazy,
    mark_replaced,
    misalign,
    real_class,
    set_real_class,
    set_values,
    snapshot,
    storage_of,
    was_sharded,
)
from paraminit.tape.replay.run import read_source
from paraminit.tape.replay.session import Findings, Session, replaying
from paraminit.tape.tensor.cell import Tape
from paraminit.tape.tensor.early_fills import why_early
from paraminit.tape.tensor.parameters import PLAIN_PARAMETERS, parameter_subclasses
from paraminit.tape.tensor.placeholder import (
    Placeholder,
    attributes,
    is_pending,
    parameter_class_being_made,
    settle,
)
from paraminit.tape.tensor.sharding import Lease
