"""Under `enable()`, a trainer resumes from a checkpoint of any engine and number of ranks.

The stock control flow runs, with its hooks and a subclass's methods. Only the *steps* are wrapped:
the stock functions that read the weights, the optimizer, the scheduler or the loss scale. A step is
left to the stock code if the checkpoint has the format and the layout that the stock code reads.
Any other checkpoint with an optimizer's state is called *foreign*, and the step restores its part
of that checkpoint as `paraminit.load(optimizer=)` would.

A *part* (`StatePart`) is the weights, the optimizer, the scheduler or the loss scale. To *take* a
part is to restore it with paraminit's code. A folder's *origins* (`SavedBy`) are the formats that
it has an optimizer's state in.

Read `steps.py` first, which has the state that the steps share, and then `trainer.py`.
"""

from paraminit.integrations.trainers.resuming import accelerate, deepspeed, fsdp  # noqa: F401
from paraminit.integrations.trainers.resuming.trainer import prepare_trainer

__all__ = ["prepare_trainer"]
