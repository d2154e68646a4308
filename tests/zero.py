"""DeepSpeed for tests, on its CPU accelerator."""

import logging

import torch


def quick_deepspeed():
    """The `deepspeed` module, told not to spend most of a minute compiling its CPU collectives."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.utils.logger.setLevel(logging.ERROR)
    return deepspeed


def zero_config(stage, precision=None, **zero_options):
    """A config under which a step is that of plain PyTorch."""
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {
            "stage": stage,
            # The defaults allocate gigabytes.
            "reduce_bucket_size": 100_000,
            "allgather_bucket_size": 100_000,
            **zero_options,
        },
        **({precision: {"enabled": True}} if precision else {}),
    }


def start_engine(model, config, optimizer=torch.optim.SGD, lr=0.1):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    engine, *_ = quick_deepspeed().initialize(
        model=model, config=config, optimizer=optimizer(trained, lr=lr)
    )
    return engine
