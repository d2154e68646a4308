import json
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn

from benchmarks.models import llama_config
from benchmarks.planning import plan_in_new_process
from paraminit.cli import doctor
from paraminit.cli.commands import main
from tests import oracle
from tests.recipe import layouts

HERE = "tests.cli.test_cli"
PLAN = ["plan", "--world-size", "4"]


def chatty():
    print("building")
    warnings.warn("careful", stacklevel=1)
    return nn.Linear(8, 8)


def rows():
    return torch.zeros(5, 8)


def broken():
    raise KeyError("line one\nline two")


def planned(capsys, *arguments, status=0):
    assert main([*PLAN, *arguments, "--json"]) == status
    return json.loads(capsys.readouterr().out)


def test_help_does_not_import_torch():
    script = (
        "import sys; from paraminit.cli.commands import main\n"
        "for command in ([], ['plan'], ['verify'], ['doctor']):\n"
        "    assert main([*command, '--help']) == 0\n"
        "assert 'torch' not in sys.modules and 'numpy' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0 and "--world-size" in done.stdout, done.stderr


def test_the_json_keeps_the_keys_of_format_1(capsys):
    flags = ["--batch", "2", "--seq", "64", "--memory", "1GB"]
    data = planned(capsys, "tests.oracle:llama", *flags)
    assert data["format"] == 1 and data["fits"] is True and data["memory"] == 10**9
    assert data.keys() >= {
        *("model", "parameter_count", "world_size", "engine", "device", "optimizer", "notes"),
        *("per_rank_bytes", "sources", "peak_phase", "engines", "suggestion"),
    }
    parts = {"parameters", "gradients", "optimizer", "gathered", "activations", "other", "peak"}
    for sizes in data["engines"].values():
        assert sizes.keys() >= parts and all(type(size) is int for size in sizes.values())
    assert data["per_rank_bytes"] == data["engines"]["fsdp2"]
    assert data["sources"]["activations"] == "traced"


def test_a_job_that_does_not_fit_exits_with_1_and_shows_bars_and_a_way_out(capsys):
    assert main([*PLAN, "tests.oracle:llama", "--memory", "160KB"]) == 1
    table = capsys.readouterr().out
    assert "#" * 30 in table and "zero3" in table and "To fit, use" in table


def test_only_json_goes_to_standard_output(capsys):
    assert main([*PLAN, f"{HERE}:chatty", "--inputs", f"{HERE}:rows", "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["per_rank_bytes"]["activations"] == 5 * 8 * 4
    assert err == "building\nparaminit: warning: careful\n"


@pytest.mark.parametrize("build", [oracle.gpt2, oracle.bert, oracle.t5, oracle.vit])
def test_a_folder_needs_only_its_config(capsys, tmp_path, build):
    model = build()
    model.config.dtype = "bfloat16"
    model.config.architectures = [type(model).__name__] if build is oracle.vit else None
    model.config.save_pretrained(tmp_path)
    data = planned(capsys, str(tmp_path), "--batch", "2", "--seq", "8")
    assert data["model"] == type(model).__name__
    assert data["engines"]["ddp"]["parameters"] == sum(p.nbytes for p in model.parameters())
    assert data["engines"]["ddp"]["gradients"] == data["engines"]["ddp"]["parameters"]


def test_layouts_and_lora_are_planned_from_a_config_file_alone(capsys, tmp_path):
    config = layouts.deepseek().config
    config.dtype = "bfloat16"
    config.save_pretrained(tmp_path)
    whole = planned(capsys, str(tmp_path))
    assert whole["startup"]["rank_read_bytes"] == whole["per_rank_bytes"]["parameters"] // 2

    split = planned(capsys, str(tmp_path), "--tp", "2", "--ep", "2", "--pp", "2")
    assert set(split["layout"].values()) == {2} and list(split["engines"]) == ["fsdp2"]

    def adapters(*flags):
        data = planned(capsys, str(tmp_path), "--lora", "4", *flags)
        added = data["parameter_count"] - whole["parameter_count"]
        assert data["per_rank_bytes"]["gradients"] == pytest.approx(added, rel=0.05)
        return added

    assert 0 < adapters("--ep", "2") < adapters()


def test_a_config_a_dtype_and_a_plot(capsys, tmp_path):
    (tmp_path / "recipe.yaml").write_text("sharding: {engine: ddp}")
    flags = ["--config", str(tmp_path / "recipe.yaml"), "--plot", str(tmp_path / "plot.svg")]
    data = planned(capsys, f"{HERE}:chatty", "--dtype", "bf16", *flags)
    assert (data["engine"], data["per_rank_bytes"]["parameters"]) == ("ddp", 72 * 2)
    assert "zero3" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ([], "COMMAND"),
        (["plan", "tests.oracle:llama"], "--world-size"),
        (["plan", "tests.oracle:llama", "--world-size", "-1"], "from 1 up"),
        ([*PLAN, "tests.oracle:llama", "--memory", "80"], "Add a unit"),
        ([*PLAN, "tests.oracle:llama", "--memory", "big"], "not a size"),
        ([*PLAN, "tests.oracle:llama", "--batch", "2"], "--seq"),
        ([*PLAN, "tests.oracle:llama", "--tp", "3"], "These would work: 1, 2, 4."),
        ([*PLAN, "tests.oracle:llama", "--config", "absent.yaml"], "no config file"),
        ([*PLAN, "tests.oracle:llama", "--dtype", "bf61"], "bfloat16"),
        ([*PLAN, "tests.oracle:llama", "--plot", "memory.doc"], ".png"),
        ([*PLAN, "tests.oracle:llama", "--plot", "absent/memory.png"], "folder"),
        ([*PLAN, "tests.oracle:llama", "--seq", "2", "--inputs", "a:b"], "one or the other"),
        ([*PLAN, "tests.planner.test_plan:stack", "--batch", "2"], "--inputs"),
        ([*PLAN, "tests.oracle:SEED"], "not a function"),
        ([*PLAN, "tests/oracle.py:llama"], "package.module:function"),
        ([*PLAN, "tests.absent:llama"], "No module named"),
        ([*PLAN, "./absent"], "not a folder"),
        ([*PLAN, "tests"], "config.json"),
        ([*PLAN, f"{HERE}:broken"], "KeyError"),
    ],
)
def test_an_error_is_one_line(capsys, arguments, text):
    assert main(arguments) == 2
    out, err = capsys.readouterr()
    assert not out and err.startswith("paraminit: error: ") and err.count("\n") == 1
    assert text in err


def test_a_traceback_is_there_for_the_asking(capsys):
    assert main([*PLAN, f"{HERE}:broken", "--traceback"]) == 2
    assert "in broken" in capsys.readouterr().err


def test_doctor_reports_versions_the_kernel_and_its_checks(capsys):
    state = torch.get_rng_state()
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert torch.__version__ in report and doctor.rng.kernel_status().reason in report
    assert report.count("  ok\n") == 2 and torch.equal(torch.get_rng_state(), state)


def test_doctor_tells_the_rest_when_a_check_fails(capsys, monkeypatch):
    monkeypatch.setattr(doctor, "_check_build", lambda: "weight differs")
    monkeypatch.setattr(doctor, "_check_slice", broken)
    assert main(["doctor"]) == 1
    report = capsys.readouterr().out
    assert "FAILED: weight differs" in report and "FAILED: KeyError" in report
    assert "fingerprint" in report


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_llama_405b_is_planned_on_1024_ranks_in_little_memory(tmp_path):
    llama_config("405B").save_pretrained(tmp_path)
    flags = ["--world-size", "1024", "--batch", "1", "--seq", "8192", "--json"]
    data, mebibytes = plan_in_new_process(tmp_path, *flags)
    assert data["parameter_count"] == 405_853_388_800
    assert data["engines"]["zero3"]["parameters"] == 405_853_388_800 * 4 // 1024
    assert mebibytes < 2048
