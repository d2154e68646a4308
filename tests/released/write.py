"""Have a release write the files that all later code must open.

    PYTHONPATH=RELEASE python tests/released/write.py tests/released/NUMBER

RELEASE is a checkout of that release. Folder 1 is from commit 56a5a34. Never rewrite a folder.
"""

import dataclasses
import json
import os
import re
import shutil
import subprocess
import sys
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


if __name__ == "__main__":
    print(f"Writing with the paraminit in {RELEASE}")
    os.mkdir(sys.argv[1])
    os.chdir(sys.argv[1])
    write_recipes()
    write_models()
    write_results()
    write_training()
