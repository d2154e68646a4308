"""A few of the random scripts of drawn.py. `make fuzz-trainers` runs hundreds."""

import pytest

from tests.integrations.trainers.drawn import Script, differences, draw


@pytest.mark.parametrize("seed", range(7), ids=lambda seed: f"{seed}-{draw(seed).engine}")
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
