"""`python -m tests.installs TORCH_VERSION`: install each way, and run the README's example.

Each install gets a new environment, and runs outside the checkout, with and without a compiler.
What is installed is the last commit.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.test_docs import EXAMPLE, ROOT

SHOW_KERNEL = "\nfrom paraminit.rng import kernel_status\nprint(kernel_status().name)"


def run(*command, **options):
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, **options).stdout


def environment(folder, *requirements):
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin/pip", "install", "--quiet", "--no-compile", *requirements)
    return folder / "bin"


def main(torch_version):
    example = EXAMPLE.search((ROOT / "README.md").read_text(encoding="utf-8"))[1]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        run("git", "clone", "--quiet", ROOT, scratch / "clone")
        tools = environment(scratch / "tools", "build")
        run(tools / "python", "-m", "build", "--outdir", scratch, scratch / "clone")
        sources = {
            "wheel": next(scratch.glob("*.whl")).as_uri(),
            "sdist": next(scratch.glob("*.tar.gz")).as_uri(),
            # Older releases of pip want a host in the address.
            "git": f"git+{ROOT.as_uri().replace('//', '//localhost', 1)}",
        }
        for kind, source in sources.items():
            wanted = f"paraminit[transformers] @ {source}"
            scripts = environment(scratch / kind, f"torch=={torch_version}", wanted)
            run(scripts / "paraminit", "--help", cwd=scratch)
            for has_compiler in (True, False):
                env = {name: value for name, value in os.environ.items() if name != "CXX"}
                env["PATH"] = os.environ["PATH"] if has_compiler else str(scripts)
                env["PARAMINIT_CACHE_DIR"] = str(scratch / f"cache-{kind}-{has_compiler}")
                output = run(scripts / "python", "-c", example + SHOW_KERNEL, cwd=scratch, env=env)
                kernel = output.split()[-1]
                assert kernel.startswith("native") == has_compiler, output
                print(f"{kind}, {'with' if has_compiler else 'without'} a compiler: {kernel}")


if __name__ == "__main__":
    main(*sys.argv[1:])
