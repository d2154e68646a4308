"""Run the scripts of launch/: in ranks that start quickly, or under the real launchers."""

import contextlib
import io
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import torch
import transformers

from tests.ranks import run_ranks

ROOT = Path(__file__).parents[2]
LAUNCH = ROOT / "launch"
ZERO = LAUNCH / "zero"
STEPS = 6
TINY = ("--model", "tiny", "--lr", "1e-2")


def import_train():
    sys.path.insert(0, str(LAUNCH))
    import train

    return train


def call_main(arguments, prepare=None):
    """What train.py prints on this rank, and then the message that it exits with."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    main = import_train().main
    if prepare:
        prepare()
    output, errors = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stop:  # argparse prints its message, and exits with a number
            print(f"exit: {errors.getvalue() if stop.code == 2 else stop.code}")
    return output.getvalue()


def train(ranks, *arguments, prepare=None):
    outputs = run_ranks(ranks, call_main, arguments, prepare, backend=None)
    assert not any("exit: " in output for output in outputs), outputs
    return outputs[0]


def refusal(ranks, *arguments, prepare=None):
    """The message that every rank exits with."""
    outputs = run_ranks(ranks, call_main, arguments, prepare, backend=None)
    (message,) = {output.partition("exit: ")[2] for output in outputs}
    return message


def losses(output):
    return {int(step): float(loss) for step, loss in re.findall(r"step +(\d+) +loss (\S+)", output)}


def printed_fingerprint(output):
    return re.search(r"fingerprint (\w+)", output)[1]


def assert_exported_plainly(folder, plain):
    exported = transformers.AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(exported.state_dict(), plain.weights, atol=2e-4, rtol=0)


@contextlib.contextmanager
def started(*command, **environment):
    """A launcher in a session of its own, which is ended with the block."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    defaults = {"PATH": path, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    process = subprocess.Popen(
        [str(word) for word in command],
        cwd=ROOT,
        env=os.environ | defaults | {name: str(value) for name, value in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    with process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)  # which launchers pass on to their ranks


def output_of(process):
    output, _ = process.communicate(timeout=600)
    assert process.returncode == 0, output
    return output
