"""A few of the random scripts of drawn.py. `make fuzz-trainers` runs hundreds."""

import pytest
import torch

from tests.integrations.trainers.drawn import Script, differences, draw


# The last one resumes with little to spare on the GPU.
@pytest.mark.parametrize("seed", [*range(7), 180], ids=lambda seed: f"{seed}-{draw(seed).engine}")
def test_the_line_does_not_change_a_random_script(seed, llama, tied_llama):
    script = draw(seed)
    assert differences(script, tied_llama if script.is_tied else llama) == [], str(script)


def test_a_script_that_acts_otherwise_with_the_line_is_caught(llama):
    steps = (
        "import paraminit",
        "model = AutoModelForCausalLM.from_pretrained(folder)",
        "if paraminit.is_lazy(model):",
        "    model.lm_head.weight.data[5, 5] += 1e-3",
        "    torch.empty(1 << 20, device=rank)",
    )
    found = "\n".join(differences(Script("ddp", steps), llama))
    assert "differ: losses" in found
    assert "GPU memory, peak before the first step" in found


LOAD = "model = AutoModelForCausalLM.from_pretrained(folder)"


@pytest.mark.parametrize(
    "step",
    [
        "if rank == 0: model(torch.tensor([[3, 4]]))",
        pytest.param("if rank == 1: model(torch.tensor([[3, 4]]))", marks=pytest.mark.slow),
        pytest.param("model.lm_head.weight.detach().numpy()", marks=pytest.mark.slow),
    ],
)
def test_ram_efficient_loading_keeps_what_was_filled_early_off_the_gpu(step, llama):
    assert differences(Script("fsdp2-efficient", ("set_seed(0)", LOAD, step)), llama) == []


def test_ram_efficient_loading_parts_a_scripts_own_tie_as_it_does_plainly(llama):
    step = "model.model.layers[1].mlp.up_proj.weight = model.model.layers[1].mlp.gate_proj.weight"
    assert differences(Script("fsdp2-efficient", ("set_seed(0)", LOAD, step)), llama) == []


@pytest.mark.slow
def test_fsdp1_needs_no_more_memory_for_a_model_that_is_partly_filled(tied_llama):
    saved = "torch.save(model.state_dict(), scratch / 'early.pt')"
    steps = "set_seed(0)", LOAD, saved, "model.resize_token_embeddings(140, mean_resizing=False)"
    assert differences(Script("fsdp1", steps), tied_llama) == []


@pytest.mark.slow
def test_zero3_resumes_with_modules_to_save_after_a_cast(llama):
    config = "LoraConfig(r=4, modules_to_save=['norm'], task_type='CAUSAL_LM')"
    steps = LOAD, f"model = get_peft_model(prepare_model_for_kbit_training(model), {config})"
    assert differences(Script("zero3", steps, dtype=torch.bfloat16, resumes=True), llama) == []


@pytest.mark.slow
def test_ram_efficient_loading_frees_a_model_that_was_filled_on_its_gpu(llama):
    steps = (
        "model = AutoModelForCausalLM.from_pretrained(folder, device_map={'': rank})",
        "if rank == 1: model(torch.tensor([[3, 4]], device=rank))",
        "model = get_peft_model(model, LoraConfig(r=4, task_type='CAUSAL_LM'))",
    )
    assert differences(Script("fsdp2-efficient", steps), llama) == []


@pytest.mark.slow
def test_a_layer_that_runs_before_zero3_starts_rounds_as_it_does_after_zero_init(llama):
    layer = "nn.Linear(64, 64, dtype=dtype)(torch.randn(1, 3, 64, dtype=dtype))"
    steps = "set_seed(0)", LOAD, f"seen.append({layer})"
    assert differences(Script("zero3", steps, dtype=torch.bfloat16), llama) == []
