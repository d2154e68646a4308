"""The wrappers for `Accelerator.load_state`.

That method first loads the models of FSDP or DeepSpeed and their optimizers. Then it runs the
pre-hooks, and passes the rest to `load_accelerator_state`: a plain model that no hook has loaded,
and its optimizer.
"""

from pathlib import Path
from typing import Any

from paraminit._compat import accelerator_state, targets
from paraminit.integrations.trainers.resuming import damage, steps
from paraminit.integrations.trainers.resuming.deepspeed import parts_asked_for
from paraminit.integrations.trainers.resuming.steps import Resume, ResumeJob
from paraminit.integrations.trainers.wrappers import Stock, around, named
from paraminit.resuming import producers
from paraminit.resuming.producers import SavedBy
from paraminit.resuming.request import StatePart


@around(targets.LOAD_STATE)
def _load_state(stock: Stock, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    """Takes a checkpoint of any engine and number of ranks."""
    models, optimizers, schedulers = accelerator_state.prepared(accelerator)
    resume = None
    # With several models or optimizers, files are paired with them by position. Engines do not
    # number them alike, so such a job is left to the stock code.
    if len(models) == 1 and len(optimizers) <= 1 and len(schedulers) <= 1:
        optimizer, scheduler = next(iter(optimizers), None), next(iter(schedulers), None)
        job = ResumeJob(models[0], optimizer, scheduler, accelerator.scaler)
        certain = StatePart.WEIGHTS | StatePart.OPTIMIZER if optimizers else StatePart.WEIGHTS
        if optimizers and not accelerator_state.has_load_hooks(accelerator):
            certain = StatePart.ALL
        unwanted = ~parts_asked_for(kwargs)
        resume = Resume(lambda: job, accelerator, certain, kwargs.get("strict"), unwanted)
    with steps.running(resume):
        return stock(accelerator, *args, **kwargs)


@around(targets.LOAD_PLAIN_STATE)
def _load_the_rest(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """Leaves only generators and samplers to the stock code if the checkpoint is foreign."""
    call, resume = named(stock, *args, **kwargs), steps.current()
    arguments, folder = call.arguments, Path(call.arguments["input_dir"])
    if resume is not None and _is_foreign(resume, folder, arguments):
        # The hooks have run, and may have loaded the model themselves.
        resume.certain = StatePart.NONE
        # The stock code loads a scheduler that Accelerate manages, whatever the keywords say.
        resume.unwanted &= ~StatePart.SCHEDULER
        steps_left = {
            StatePart.WEIGHTS: arguments["models"],
            StatePart.OPTIMIZER: arguments["optimizers"],
            StatePart.SCHEDULER: arguments["schedulers"],
            StatePart.LOSS_SCALE: arguments["optimizers"] or arguments["scaler"] is not None,
        }
        resume.take_foreign(
            folder, StatePart(sum(part.value for part, is_left in steps_left.items() if is_left))
        )
        arguments.update(models=[], optimizers=[], schedulers=[], scaler=None)
    elif resume is not None and resume.is_regrouped and arguments["schedulers"]:
        resume.take(folder, StatePart.SCHEDULER, steps.fsdp_format(resume.owner))
        arguments.update(schedulers=[])
    with damage.naming_files(folder):
        attributes = stock(*call.args, **call.kwargs)
    return attributes if "step" in attributes else attributes | _step_of_first_rank(folder)


def _is_foreign(resume: Resume, folder: Path, arguments: dict[str, Any]) -> bool:
    """Return whether `load_accelerator_state`, with these arguments, cannot read `folder`."""
    if not steps.is_plain(resume.owner):
        return resume.is_foreign
    if not (saved_by := resume.origins_of(folder)):
        return False
    if arguments["optimizers"]:
        return (
            SavedBy.PLAIN not in saved_by or not (folder / producers.ACCELERATE_OPTIMIZER).is_file()
        )
    has_weights = any(
        (folder / name).is_file() for name in ("model.safetensors", "pytorch_model.bin")
    )
    return bool(arguments["models"]) and not has_weights


def _step_of_first_rank(folder: Path) -> dict[str, Any]:
    """Return rank 0's saved step count, for a rank that the saving job did not have.

    With another count, this rank would accumulate gradients out of step with the others.
    """
    from accelerate.utils import load

    try:
        return {"step": load(folder / "random_states_0.pkl")["step"]}
    except Exception:  # as in the stock code, for which this file is optional
        return {}
