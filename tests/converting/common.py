import contextlib
import io
import json
import warnings
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

from paraminit.cli.commands import main

AUTO = transformers.AutoModelForCausalLM
TOKENS = torch.arange(4, 12)[None]


def run(*arguments):
    """The exit status of `paraminit convert`, and all that it printed."""
    with contextlib.redirect_stdout(said := io.StringIO()), contextlib.redirect_stderr(said):
        return main(["convert", *map(str, arguments)]), said.getvalue()


def convert(*arguments):
    status, said = run(*arguments, "--traceback")
    assert status == 0, said
    return said


def refused(source, folder, *flags):
    """The error. The folder must be as it was."""
    before = snapshot(folder)
    status, said = run(source, folder, *flags)
    assert status == 2, said
    assert snapshot(folder) == before
    assert "rename=" not in said and "strict=" not in said, "the command has no such arguments"
    return said


def snapshot(folder):
    if not Path(folder).exists():
        return None
    return {
        str(p.relative_to(folder)): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()
    }


def weights(folder, stem="model"):
    return load_file(Path(folder, f"{stem}.safetensors"))


def assert_holds(folder, expected, stem="model"):
    torch.testing.assert_close(weights(folder, stem), dict(expected), rtol=0, atol=0)


def edit_weights(folder, add=(), remove=(), stem="model"):
    state = {key: value for key, value in weights(folder, stem).items() if key not in remove}
    save_file(state := state | dict(add), Path(folder, f"{stem}.safetensors"), {"format": "pt"})
    return state


def config_of(folder, name="config.json"):
    return json.loads(Path(folder, name).read_text())


def edit_config(folder, name="config.json", **changes):
    Path(folder, name).write_text(json.dumps(config_of(folder, name) | changes))


def write_files(folder, files):
    for name, text in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text)


def trained(model, folder=None, **options):
    """The model with a LoRA adapter whose every tensor has changed."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, **options)).eval()
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.data.add_(0.1 * torch.randn_like(parameter))
        if folder:
            adapted.save_pretrained(folder)
    return adapted


def reopened(folder, auto=AUTO):
    """The model of a folder in which transformers misses nothing."""
    model, found = auto.from_pretrained(folder, output_loading_info=True)
    assert not found["missing_keys"] and not found["mismatched_keys"]
    return model
