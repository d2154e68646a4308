"""Have a release write the files that all later code must open.

    PYTHONPATH=RELEASE python tests/released/write.py tests/released/NUMBER [PART ...]

RELEASE is a checkout of that release. Never rewrite a folder.

- Folder 1 is from commit 56a5a34: recipes, models, results and training.
- Folder 2 is from commit 02c7c89: recipes, models, results and folders.
"""

import copy
import dataclasses
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import paraminit

ROOT = Path(__file__).resolve().parents[2]
RELEASE = Path(paraminit.__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))  # only now, so that paraminit is the release's and the cases are ours

from tests.released import cases  # noqa: E402

LLAMA = {
    "model_type": "llama",
    "vocab_size": 128,
    "hidden_size": 8,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "tie_word_embeddings": True,
}
TEXT = " ".join(f"{number} and {number} make {2 * number}." for number in range(30))


def write_json(name, data):
    Path(name).write_text(json.dumps(data, indent=1) + "\n", encoding="utf-8")


def write_recipes():
    for syntax in ("json", "toml", "yaml"):
        paraminit.Config.load(cases.RECIPE).save(f"recipe.{syntax}")


def write_models():
    steps, descriptions = {}, {}
    fingerprints = {"counted": paraminit.fingerprint(cases.counted())}
    for kind in cases.KINDS:
        model = cases.build(kind)
        torch.save(model, f"{kind}.model.pt")
        torch.save(model.state_dict(), f"{kind}.state.pt")
        steps[kind] = cases.step(model)
        descriptions[kind], fingerprints[kind] = cases.describe(model), paraminit.fingerprint(model)
    torch.manual_seed(0)
    torch.save(cases.build_lazily(), "lazy.model.pt")
    torch.save(steps, "steps.pt")
    write_json("models.json", descriptions)
    write_json("fingerprints.json", fingerprints)


def without_folders(report):
    """Call sites are absolute paths, which do not belong in the repository."""
    entries = [dataclasses.replace(e, site=e.site and Path(e.site).name) for e in report.tensors]
    return dataclasses.replace(report, tensors=tuple(entries))


def write_results():
    report, plan = without_folders(cases.materialize_report()), cases.plan()
    verification = paraminit.verify(cases.Net)
    results = {
        "config": paraminit.Config.load("recipe.yaml"),
        "report": report,
        "verification": dataclasses.replace(
            verification, report=without_folders(verification.report)
        ),
        "policy": cases.checkpoint(cases.Net()),
        "norms": paraminit.apply_fast_norms(cases.Net()),
        "upcasting": cases.store_in_fp8(cases.Net()),
        "plan": plan,
        "errors": [
            error("a message")
            for error in (
                paraminit.ConfigError,
                paraminit.NotMaterializedError,
                paraminit.RankMismatchError,
                paraminit.WeightsError,
            )
        ],
    }
    torch.save(results, "results.pt")
    write_json("report.json", report.to_dict())
    write_json("plan.json", plan.to_dict())


def write_training():
    """Four steps on two ranks. The save of step 2 is kept, with all the losses."""
    os.mkdir("train")
    write_json("train/config.json", LLAMA)
    Path("train/text.txt").write_text(TEXT, encoding="utf-8")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    launcher += ["--master-addr", "127.0.0.1", "--master-port", "29731"]
    flags = ["--model", "config.json", "--text", "text.txt", *cases.TRAINING]
    flags += ["--checkpoints", "saves", "--save-every", "2"]
    command = [*launcher, RELEASE / "launch" / "train.py", *flags]
    environment = os.environ | {"PYTHONPATH": str(RELEASE), "CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.check_output(command, cwd="train", env=environment, text=True)
    shutil.rmtree("train/saves/step-4")
    losses = re.findall(r"step +(\d+) +loss (\S+)", output)
    write_json("train/losses.json", {step: float(loss) for step, loss in losses})


def write_folders():
    """What `save` and `convert` write, and the values that it must give."""
    import peft
    import torch.distributed.checkpoint as dcp
    import transformers

    from paraminit.cli.commands import main

    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA))
    states = {"whole": model.state_dict(), "sharded": model.state_dict()}
    paraminit.save(model, "folders/whole")
    paraminit.save(model, "folders/sharded", max_shard_size="4KB")
    paraminit.save(cases.build("fp8"), "folders/plain")
    with tempfile.TemporaryDirectory() as source:
        dcp.save(model.state_dict(), checkpoint_id=source)
        assert not main(["convert", source, "folders/converted", "--model", "folders/whole"])
    states["converted"] = model.state_dict()
    states = copy.deepcopy(states)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    paraminit.save(adapted := peft.get_peft_model(model, config), "folders/adapter")
    states["adapter"] = copy.deepcopy(adapted.state_dict())
    assert not main(["convert", "folders/whole", "folders/merged", "--adapter", "folders/adapter"])
    states["merged"] = adapted.merge_and_unload().state_dict()
    torch.save(states, "folders/states.pt")


if __name__ == "__main__":
    print(f"Writing with the paraminit in {RELEASE}")
    os.mkdir(sys.argv[1])
    os.chdir(sys.argv[1])
    for part in (write_recipes, write_models, write_results, write_training, write_folders):
        if part.__name__.removeprefix("write_") in sys.argv[2:] or not sys.argv[2:]:
            part()
