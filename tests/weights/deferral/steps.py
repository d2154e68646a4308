"""What users do to a pretrained model before they shard it. Each step gets it and its folder."""

import copy
import functools

import peft
import torch
from peft.tuners.lora.astra import preprocess_astra
from peft.tuners.lora.config import AstraConfig, CordaConfig
from peft.tuners.lora.corda import preprocess_corda
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM

from tests.oracle import llama

LAYERS = ["q_proj", "down_proj"]
TOKENS = torch.arange(24).view(2, 12)


def save_checkpoints(folder):
    torch.manual_seed(1)
    for name in ("base", "other"):
        llama(intermediate_size=64, use_cache=False).save_pretrained(folder / name)
    for name, use_dora in (("lora", False), ("dora", True)):
        config = peft.LoraConfig(target_modules=LAYERS, init_lora_weights=False, use_dora=use_dora)
        peft.get_peft_model(base(folder), config).save_pretrained(folder / name)


def base(folder, name="base"):
    return AutoModelForCausalLM.from_pretrained(folder / name)


def lora(initialiser=True, **options):
    def step(model, folder):
        return peft.get_peft_model(model, lora_config(initialiser, **options))

    return step


def lora_config(initialiser, target_modules=LAYERS, **options):
    return peft.LoraConfig(
        r=4, target_modules=target_modules, init_lora_weights=initialiser, **options
    )


def from_activations(initialiser, preprocess, **options):
    def step(model, folder):
        config = lora_config(initialiser, **copy.deepcopy(options))
        preprocess(model, config, torch.no_grad()(lambda: model(TOKENS.view(1, -1))))
        return peft.get_peft_model(model, config)

    return step


def lora_ga(model, folder):
    config = lora_config("lora_ga", lora_ga_config=peft.LoraGAConfig())
    peft.preprocess_loraga(model, config, lambda: model(TOKENS, labels=TOKENS).loss.backward())
    return peft.get_peft_model(model, config)


def eva(model, folder):
    model = peft.get_peft_model(model, lora_config("eva", eva_config=peft.EvaConfig(rho=1.0)))
    batches = [{"input_ids": TOKENS, "attention_mask": torch.ones_like(TOKENS)}] * 2
    options = {"gather_distributed_inputs": False, "show_progress_bar": False}
    peft.initialize_lora_eva_weights(model, batches, **options)
    return model


def prompt_from_vocabulary(model, folder):
    options = {"num_virtual_tokens": 4, "prompt_tuning_init": "SAMPLE_VOCAB"}
    return peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", **options))


def merged(adapter):
    def step(model, folder):
        return peft.PeftModel.from_pretrained(model, folder / adapter).merge_and_unload()

    return step


def resized(size):
    def step(model, folder):
        model.resize_token_embeddings(size)
        return model

    return step


def resized_with_dora(model, folder):
    return lora(use_dora=True)(resized(107)(model, folder), folder)


@torch.no_grad()
def averaged(model, folder):
    other = load_file(folder / "other" / "model.safetensors")
    for name, parameter in model.named_parameters():
        parameter.copy_((parameter + other[name]) / 2)
    return model


@torch.no_grad()
def interpolated(model, folder):
    for ours, theirs in zip(model.parameters(), base(folder, "other").parameters(), strict=True):
        ours.lerp_(theirs, 0.3)
    return model


def upcycled(model, folder):
    """The first layer's experts are modules, and the second layer's one stacked tensor."""
    first, second = model.model.layers
    first.mlp = nn.ModuleList(copy.deepcopy(first.mlp) for _ in range(3))
    second.mlp = nn.ParameterDict(
        {name: torch.stack([each.weight] * 3) for name, each in second.mlp.named_children()
         if isinstance(each, nn.Linear)}
    )  # fmt: skip
    second.router = nn.Linear(model.config.hidden_size, 3)
    return model


_INITIALISERS = [True, False, "gaussian", "orthogonal", "nora", "olora", "mica"]
STEPS = {
    **{f"lora {each}": lora(each) for each in (*_INITIALISERS, "pissa", "pissa_niter_2")},
    "dora": lora(use_dora=True, target_modules=[*LAYERS, "embed_tokens"]),
    "trainable tokens": lora(trainable_token_indices=[1, 5]),
    "modules_to_save": lora(modules_to_save=["embed_tokens"], ensure_weight_tying=True),
    "replicated layers": lora(layer_replication=[(0, 2), (1, 2)]),
    "prompt": prompt_from_vocabulary,
    "merged lora": merged("lora"),
    "merged dora": merged("dora"),
    "grown": resized(107),
    "shrunk": resized(90),
    "grown with dora": resized_with_dora,
    "averaged": averaged,
    "interpolated": interpolated,
    "upcycled": upcycled,
}
# These run the model, which a lazy one does only inside its block.
STEPS_THAT_RUN_IT = {
    "corda": from_activations("corda", preprocess_corda, corda_config=CordaConfig()),
    "astra": from_activations("astra", preprocess_astra, astra_config=AstraConfig()),
    "lora_ga": lora_ga,
    "eva": eva,
}

# What PEFT's methods need in order to fit the small model.
_METHOD_OPTIONS = {
    "ADALORA": {"total_step": 10},
    "ADAMSS": {"r": 8, "num_subspaces": 2},
    "ADAPTION_PROMPT": {"target_modules": "self_attn", "adapter_len": 2, "adapter_layers": 1},
    "C3A": {"block_size": 8},
    "FOURIERFT": {"n_frequency": 20},
    "IA3": {"feedforward_modules": ["down_proj"]},
    "LN_TUNING": {"target_modules": ["norm"]},
    "MISS": {"r": 4},
    "P_TUNING": {"encoder_hidden_size": 8},
    "ROAD": {"group_size": 8},
    "SHIRA": {"r": 2},
    "TRAINABLE_TOKENS": {"target_modules": ["embed_tokens"], "token_indices": [1, 2]},
    "VBLORA": {"vector_length": 8},
    "WAVEFT": {"n_frequency": 20},
}


def method(kind, model, folder):
    cls = peft.PEFT_TYPE_TO_CONFIG_MAPPING[kind]
    usual = {"task_type": "CAUSAL_LM", "target_modules": LAYERS, "num_virtual_tokens": 4}
    options = {key: value for key, value in usual.items() if key in cls.__dataclass_fields__}
    options |= _METHOD_OPTIONS.get(kind, {})
    if kind == "XLORA":
        options |= {"hidden_size": 32, "adapters": {"0": str(folder / "lora")}}
    return peft.get_peft_model(model, cls(**options))


METHODS = {
    kind.value: functools.partial(method, kind.value) for kind in peft.PEFT_TYPE_TO_CONFIG_MAPPING
}
METHODS["loftq"] = lambda *arguments: lora("loftq", loftq_config=peft.LoftQConfig(2))(*arguments)
