"""Under `enable()`, a trainer resumes from a checkpoint of any engine and number of ranks.

The stock control flow runs, with its hooks and a subclass's methods. Only the steps that read files
are wrapped. A step is left to the stock code if the checkpoint is in the format and the layout that
this code reads. Any other checkpoint with an optimizer's state is called foreign here, and the step
restores its part of that as `paraminit.load(optimizer=)` would. `steps.py` has what they share.
"""

from paraminit.integrations.trainers.resuming import accelerate, deepspeed, fsdp  # noqa: F401
from paraminit.integrations.trainers.resuming.trainer import prepare_trainer

__all__ = ["prepare_trainer"]
