"""Write the notes that say what a plan's figures assume and leave out."""

from collections import defaultdict

from paraminit.planner.ledger import OPTIMIZERS, Ledger
from paraminit.planner.pipeline import MICROBATCHES_PER_STAGE
from paraminit.planner.splits import degrees_of
from paraminit.recipe.config import Config


def notes_on(
    config: Config, stages: list[Ledger], engines: dict[str, Ledger], quantize: str | None
) -> list[str]:
    """Return the notes that apply to a plan.

    `stages` has the ledgers of the config's own engine, and `engines` has a ledger for each engine
    that the plan compares.
    """
    number, cost = max(enumerate(stages), key=lambda pair: pair[1].reserved)
    is_traced, job = cost.timeline.activation_bytes is not None, cost.job
    offloaded = " and ".join(sorted(job.offloaded))
    notes = {
        "Activations are left out, since there are no example inputs (--batch and --seq).": (
            not is_traced
        ),
        "The kernels and the optimizer are the CPU's. For a GPU's, give --device cuda.": job.on_cpu,
        f"This is stage {number + 1} of {len(stages)}, the fullest, with {len(stages) - number} "
        f"of {MICROBATCHES_PER_STAGE * len(stages)} microbatches in flight under 1F1B.": (
            len(stages) > 1
        ),
        "Each rank's experts are taken to get an equal share of the tokens.": (
            is_traced and degrees_of(config)["expert_parallel"] > 1
        ),
        "The activations are those of eager mode. Compiled code usually keeps fewer.": (
            is_traced and config.compile is not None
        ),
        "Offloaded activations are counted as if they stayed on the device.": (
            is_traced and not job.on_cpu and "'offload'" in repr(config.checkpointing)
        ),
        f"The peak is the device's. In host memory beside it: {offloaded}.": (
            bool(offloaded) and not job.on_cpu
        ),
        "The part of the optimizer that is not offloaded counts as other.": (
            job.zero.offload_ratio < 1 and "optimizer" in job.offloaded and not job.on_cpu
        ),
        f"These DeepSpeed keys are not counted: {', '.join(job.zero.not_counted)}.": (
            bool(job.zero.not_counted)
        ),
        f"The {quantize} scales are whole on every rank, and count as other. The codes must be "
        "stored in the model's dtype (bnb_4bit_quant_storage), or Accelerate leaves them whole.": (
            quantize is not None
        ),
        **_on_precision(engines),
        "Only tensors are counted. Leave room for the runtime and its workspaces.": True,
    }
    return [note for note, applies in notes.items() if applies]


def _on_precision(engines: dict[str, Ledger]) -> dict[str, bool]:
    """Return the note about the dtypes of optimizer state, mapped to whether it applies."""
    by_bits = defaultdict(list)
    for name, ledger in engines.items():
        if OPTIMIZERS[ledger.job.optimizer] and ledger.inventory.trained():
            bits = " and ".join(str(8 * size) for size in sorted(ledger.state_sizes()))
            by_bits[bits].append(name)
    kinds = "; ".join(f"{bits} bits under {', '.join(names)}" for bits, names in by_bits.items())
    note = f"The engines keep the optimizer's state in different dtypes: {kinds}."
    return {note: len(by_bits) > 1}
