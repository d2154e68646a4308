"""The folders that Trainer, Accelerate and Lightning really write, under each engine."""

import os

import pytest
import torch
import transformers
from torch import nn

import paraminit
from tests.converting.common import AUTO, TOKENS, convert, trained, weights
from tests.gpu import run_on_gpus
from tests.oracle import llama
from tests.zero import quick_deepspeed, zero_config

pytestmark = pytest.mark.slow
ROWS = [{"input_ids": TOKENS[0] + shift, "labels": TOKENS[0] + shift} for shift in range(4)]
FSDP = [f"fsdp{version}-{kind}" for version in (1, 2) for kind in ("full", "sharded")]


def model_for(is_lora, saved=("norm",)):
    torch.manual_seed(0)
    model = AUTO.from_pretrained("base")
    return trained(model, modules_to_save=list(saved)).train() if is_lora else model


def state_dict_type(engine):
    return f"{engine.partition('-')[2].upper()}_STATE_DICT"


def zero_for(engine):
    quick_deepspeed()
    gathers = {"stage3_gather_16bit_weights_on_model_save": engine.endswith("gather")}
    return zero_config(int(engine[4]), **gathers)


def with_trainer(engine, is_lora):
    options = {}
    if engine.startswith("fsdp"):
        fsdp = {"version": int(engine[4]), "state_dict_type": state_dict_type(engine)}
        options = {"fsdp": True, "fsdp_config": fsdp}
    elif engine.startswith("zero"):
        options = {"deepspeed": zero_for(engine) | {"gradient_clipping": "auto"}}
    steps = {"max_steps": 1, "save_steps": 1, "per_device_train_batch_size": 1}
    args = transformers.TrainingArguments(
        "run", report_to=[], learning_rate=0.01, **steps, **options
    )
    # Under FSDP1, PEFT gathers a saved module on the first rank alone, which hangs.
    model = model_for(is_lora, saved=[] if engine == "fsdp1-full" else ["norm"])
    trainer = transformers.Trainer(model, args, train_dataset=ROWS)
    trainer.train()
    paraminit.save(trainer.model_wrapped, "expected")


def with_accelerate(engine, is_lora):
    import accelerate

    options = {}
    if engine.startswith("fsdp"):
        os.environ.update(ACCELERATE_USE_FSDP="true", FSDP_VERSION=engine[4])
        options["fsdp_plugin"] = accelerate.FullyShardedDataParallelPlugin(
            fsdp_version=int(engine[4]),
            state_dict_type=state_dict_type(engine),
            use_orig_params=engine[4] == "1" or None,
        )
    elif engine.startswith("zero"):
        options["deepspeed_plugin"] = accelerate.DeepSpeedPlugin(hf_ds_config=zero_for(engine))
    accelerator, model = accelerate.Accelerator(**options), model_for(is_lora)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    model, optimizer = accelerator.prepare(model, optimizer)
    tokens = TOKENS.to(accelerator.device)
    accelerator.backward(model(input_ids=tokens, labels=tokens).loss)
    optimizer.step()
    accelerator.save_state("state")
    paraminit.save(model, "expected")


def with_lightning(engine, is_lora):
    import lightning
    from lightning.pytorch import strategies

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.save_hyperparameters()
            self.network = model_for(is_lora)

        def training_step(self, batch):
            return self.network(**batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad])

    strategy = engine
    if engine.startswith("fsdp"):
        strategy = strategies.FSDPStrategy(state_dict_type=engine.partition("-")[2])
    elif engine.startswith("zero"):
        strategy = strategies.DeepSpeedStrategy(config=zero_for(engine))
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(devices=2, strategy=strategy, max_steps=1, **quiet)
    trainer.fit(module := Module(), torch.utils.data.DataLoader(ROWS))
    trainer.save_checkpoint("last.ckpt")
    if engine.startswith("fsdp"):
        with type(trainer.model).summon_full_params(trainer.model):
            state = {
                key: value.clone() for key, value in nn.Module.state_dict(module.network).items()
            }
        module.network = model_for(is_lora)
        module.network.load_state_dict(state)
    paraminit.save(module.network, "expected")


def in_folder(folder, script, *arguments):
    os.chdir(folder)
    script(*arguments)


@pytest.mark.parametrize("is_lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize(
    ("script", "source", "engine"),
    [
        *(
            (with_trainer, "run/checkpoint-1", e)
            for e in ("ddp", *FSDP, "zero2", "zero3", "zero3-gather")
        ),
        *((with_accelerate, "state", e) for e in ("ddp", *FSDP, "zero2", "zero3")),
        *((with_lightning, "last.ckpt", e) for e in ("ddp", *FSDP[:2], "zero2", "zero3")),
    ],
)
def test_a_trainers_checkpoint_gives_the_trained_model(script, source, engine, is_lora, tmp_path):
    llama(tie_word_embeddings=False).save_pretrained("base")
    run_on_gpus(2, in_folder, tmp_path, script, engine, is_lora, strays=True)
    has_config = script is with_trainer and not engine.endswith("sharded")
    convert(source, "out", *([] if has_config else ["--model", "expected"]))
    stem = "adapter_model" if is_lora else "model"
    torch.testing.assert_close(weights("out", stem), weights("expected", stem), rtol=0, atol=0)
    assert os.path.exists("out/adapter_config.json" if is_lora else "out/config.json")
