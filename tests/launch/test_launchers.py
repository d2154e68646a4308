"""The real launchers, on loopback."""

import os
import sys
from pathlib import Path

import pytest

from tests.launch.running import (
    LAUNCH,
    STEPS,
    TINY,
    losses,
    output_of,
    printed_fingerprint,
    started,
)
from tests.ranks import free_port

FLAGS = (*TINY, "--steps", STEPS)
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def assert_trained_plainly(output, plain):
    assert "on 2 cpu rank(s)" in output
    assert printed_fingerprint(output) == plain.fingerprint
    assert losses(output) == pytest.approx(plain.losses, abs=1e-4)


def test_two_torchrun_agents_run_the_script_for_many_nodes(plain):
    job = {"NODES": 2, "RANKS": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    command = (LAUNCH / "many_nodes.sh", *FLAGS)
    with (
        started(*command, NODE_RANK=0, **job, **LOOPBACK) as first,
        started(*command, NODE_RANK=1, **job, **LOOPBACK) as second,
    ):
        assert_trained_plainly(output_of(first), plain)
        assert not losses(output_of(second))


@pytest.mark.slow
def test_the_deepspeed_launcher_runs_its_script(plain):
    job = {"RANKS": 2, "MASTER_PORT": free_port(), "HOSTFILE": os.devnull}
    with started(LAUNCH / "deepspeed.sh", *FLAGS, **job, **LOOPBACK) as launcher:
        assert_trained_plainly(output_of(launcher), plain)


@pytest.mark.slow
def test_the_script_for_one_node_runs_the_demo():
    with started(LAUNCH / "one_node.sh", RANKS=2, **LOOPBACK) as launcher:
        output = output_of(launcher)
    assert "99.5M parameters" in output
    assert "Peak memory" in output
    assert "Equal to a plain build" in output
    first, *_, last = losses(output).values()
    assert last < first - 1.5


SRUN = """#!/bin/sh
shift
SLURM_NODEID=1 "$@" &
SLURM_NODEID=0 "$@" && wait $!
"""


@pytest.mark.slow
def test_the_slurm_script_starts_an_agent_on_each_node(plain, tmp_path):
    """Stand-ins play Slurm's two commands. Everything that they start is real."""
    scontrol = "#!/bin/sh\necho 127.0.0.1; echo 127.0.0.2\n"
    for name, script in {"srun": SRUN, "scontrol": scontrol}.items():
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    slurm = {"SLURM_JOB_NODELIST": "node[1-2]", "SLURM_JOB_NUM_NODES": 2, "SLURM_JOB_ID": 1}
    job = {"PATH": path, "RANKS": 1, "MASTER_PORT": free_port()}
    with started(LAUNCH / "slurm.sbatch", *FLAGS, **slurm, **job, **LOOPBACK) as batch:
        assert_trained_plainly(output_of(batch), plain)
