"""`paraminit run`, as Python and the launchers start it."""

import json
import os
import subprocess
import sys

import pytest

from paraminit.cli.commands import main
from tests.ranks import free_port, run_ranks

SCRIPT = """
import json, os, sys
import neighbour
from paraminit.integrations.trainers.wrappers import EnableState
with open(f"{os.path.dirname(__file__)}/{os.getenv('LOCAL_RANK', 0)}.json", "w") as file:
    json.dump([__name__, EnableState.is_enabled, sys.argv[1:]], file)
"""
ARGUMENTS = ["--help", "-m", "two words", "--traceback", "--", "--local_rank=7"]


@pytest.fixture
def script(tmp_path):
    (tmp_path / "neighbour.py").touch()
    (tmp_path / "train.py").write_text(SCRIPT)
    return tmp_path / "train.py"


def seen(script, rank=0):
    return json.loads((script.parent / f"{rank}.json").read_text())


def command(folder, arguments):
    os.chdir(folder)
    try:
        return main(arguments)
    except SystemExit as stop:
        return "exit", stop.code


def run(folder, *arguments):
    return run_ranks(1, command, folder, [*map(str, arguments)], backend=None)[0]


def test_a_script_or_a_module_gets_all_its_arguments(script):
    for folder, program in (("/", [script]), (script.parent, ["-m", "train"])):
        assert run(folder, "run", *program, *ARGUMENTS) == 0
        assert seen(script) == ["__main__", True, ARGUMENTS]
        (script.parent / "0.json").unlink()


def test_a_launchers_local_rank_is_passed_on(script):
    assert run("/", "--local_rank=1", "run", script, "x") == 0
    assert seen(script)[2] == ["--local_rank=1", "x"]


def test_the_exit_status_and_errors_are_the_scripts_own(script):
    script.write_text("raise SystemExit(7)")
    assert run("/", "run", script) == ("exit", 7)
    script.write_text("{}['absent']")
    with pytest.raises(AssertionError, match=r"(?s)train\.py.*KeyError: 'absent'"):
        run("/", "run", script)


@pytest.mark.parametrize("arguments", [[], ["absent.py"]])
def test_a_missing_script_is_one_line(arguments, capsys):
    assert main(["run", *arguments]) == 2
    assert capsys.readouterr().err.count("\n") == 1


LAUNCHERS = {
    "torchrun": "torch.distributed.run --master-port {} --nproc-per-node 2 -m",
    "accelerate": "accelerate.commands.launch --main_process_port {} --cpu -m",
    "deepspeed": "deepspeed.launcher.runner --master_port {} --num_accelerators 1 --module",
}


@pytest.mark.slow
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_it_runs_under_each_launcher(launcher, script):
    start = LAUNCHERS[launcher].format(free_port()).split()
    subprocess.run([sys.executable, "-m", *start, "paraminit", "run", script, "--x"], check=True)
    assert seen(script)[:2] == ["__main__", True] and seen(script)[2][-1] == "--x"


@pytest.mark.slow
def test_the_ranks_that_lightning_starts_run_under_it_too(script):
    options = "accelerator='cpu', strategy='ddp', devices=2"
    launch = f"import lightning\nfabric = lightning.Fabric({options})\nfabric.launch()\n"
    script.write_text(f"{launch}{SCRIPT}fabric.barrier()")
    subprocess.run([sys.executable, "-m", "paraminit", "run", script, "--x"], check=True)
    assert seen(script, 0) == seen(script, 1) == ["__main__", True, ["--x"]]
