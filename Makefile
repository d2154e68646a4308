# Each target sets up what it needs in $(VENV).
PYTHON ?= python3
TORCH ?= 2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
# Through PATH, so that launcher scripts find this environment's torchrun and deepspeed.
RUN := PATH="$(abspath $(BIN)):$$PATH"
# The tests start hundreds of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt torch==$(TORCH)
CORE_TESTS := tests/rng tests/tape tests/context tests/managed tests/fill tests/compat/test_tape.py tests/engines/test_fsdp2.py

.PHONY: demo test test-slow test-core test-torch test-install lint sweep fuzz databases benchmarks

demo: $(VENV)/demo-ready
	$(RUN) torchrun --standalone --nproc-per-node 2 launch/train.py

# By file, since the tests of one often share a run on ranks.
test: $(VENV)/dev-ready
	$(RUN) OMP_NUM_THREADS=1 pytest -q -n 2 --dist loadfile

test-slow: $(VENV)/dev-ready
	$(RUN) OMP_NUM_THREADS=1 pytest -q -n 2 --dist loadfile -m slow

test-core: $(VENV)/dev-ready
	$(RUN) OMP_NUM_THREADS=1 pytest -q -n 2 $(CORE_TESTS)

# The core suite on another torch: make test-torch TORCH=2.14.1
test-torch:
	$(MAKE) test-core VENV=.venv-torch-$(TORCH)

test-install: $(VENV)/dev-ready
	$(RUN) python -m tests.installs $(TORCH)

lint: $(VENV)/dev-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

sweep: $(VENV)/dev-ready
	$(RUN) python -m tests.sweep

fuzz: $(VENV)/dev-ready
	$(RUN) OMP_NUM_THREADS=1 python -m tests.tape.programs 1000 50000

databases: $(VENV)/dev-ready
	$(RUN) OMP_NUM_THREADS=1 python -m tests.databases

benchmarks: $(VENV)/dev-ready
	$(RUN) python -m benchmarks --output runs/benchmarks

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/demo-ready: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable ".[transformers,weights]"
	touch $@

$(VENV)/dev-ready: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable ".[dev]"
	touch $@

# The ends of the range in docs/trainers.md. TESTS=... runs other files in the same environment.
.PHONY: test-oldest test-newest
OLDEST_TORCH := 2.11.0
OLDEST_VENV ?= .venv-oldest
NEWEST_VENV ?= .venv-newest
TRAINER_TESTS := tests/compat/test_targets.py tests/integrations/trainers/test_accelerate.py

# The trainers' tests need the simulated GPUs of $(TORCH), so the oldest torch is run on its own.
test-oldest: test-oldest-libraries
	$(MAKE) test-torch TORCH=$(OLDEST_TORCH)

.PHONY: test-oldest-libraries
test-oldest-libraries: $(OLDEST_VENV)/ready
	OMP_NUM_THREADS=1 $(OLDEST_VENV)/bin/python -m pytest -q $(or $(TESTS),$(TRAINER_TESTS))

$(OLDEST_VENV)/ready:
	$(PYTHON) -m venv $(OLDEST_VENV)
	$(OLDEST_VENV)/bin/pip install --quiet torch==$(TORCH) transformers==5.6.0 accelerate==1.11.0 \
		peft hypothesis pytest -e ".[config,deepspeed,weights]"
	touch $@

test-newest:
	$(PYTHON) -m venv $(NEWEST_VENV)
	$(NEWEST_VENV)/bin/pip install --quiet --upgrade --upgrade-strategy eager -e ".[dev]"
	PATH="$(abspath $(NEWEST_VENV))/bin:$$PATH" OMP_NUM_THREADS=1 pytest -q -n 2 --dist loadfile $(TESTS)

# Composer pins a torch older than paraminit's minimum, so it gets an environment of its own, and
# paraminit is imported from the checkout.
.PHONY: test-composer
test-composer: .venv-composer/ready
	.venv-composer/bin/python -c "import composer"
	.venv-composer/bin/python -m pytest tests/integrations/test_composer.py

.venv-composer/ready:
	python3 -m venv .venv-composer
	.venv-composer/bin/pip install composer==0.32.1 hypothesis pytest
	touch $@

# torchtitan needs a huggingface_hub that is too old for transformers, so it has one too.
.PHONY: test-torchtitan
test-torchtitan: .venv-torchtitan/ready
	.venv-torchtitan/bin/python -c "import torchtitan"
	OMP_NUM_THREADS=1 .venv-torchtitan/bin/python -m pytest tests/integrations/test_torchtitan.py

.venv-torchtitan/ready:
	$(PYTHON) -m venv .venv-torchtitan
	.venv-torchtitan/bin/pip install torch==$(TORCH) torchtitan==0.3.0 triton hypothesis pytest -e .
	touch $@

# ms-swift needs older releases of transformers, PEFT and TRL.
.PHONY: test-swift test-trainers
test-swift: .venv-swift/ready
	.venv-swift/bin/python -c "import swift"
	SIMGPU_COUNT=2 CUDA_VISIBLE_DEVICES=0,1 HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 \
		.venv-swift/bin/python -m pytest tests/integrations/trainers/test_swift.py

.venv-swift/ready:
	$(PYTHON) -m venv .venv-swift
	.venv-swift/bin/pip install torch==$(TORCH) ms-swift==4.6.0 accelerate==1.16.0 hypothesis pytest -e .
	touch $@

# LlamaFactory needs older releases too. PyPI's torchvision, and the compiled part of its torchaudio,
# do not load beside a CPU build of torch, and training on text needs neither.
.PHONY: test-llamafactory test-trl
LLAMAFACTORY_VENV ?= .venv-llamafactory
test-llamafactory: $(LLAMAFACTORY_VENV)/ready
	$(LLAMAFACTORY_VENV)/bin/python -c "import llamafactory.train.tuner"
	SIMGPU_COUNT=2 CUDA_VISIBLE_DEVICES=0,1 HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 \
		$(LLAMAFACTORY_VENV)/bin/python -m pytest tests/integrations/trainers/test_llamafactory.py

$(LLAMAFACTORY_VENV)/ready:
	$(PYTHON) -m venv $(LLAMAFACTORY_VENV)
	$(LLAMAFACTORY_VENV)/bin/pip install torch==$(TORCH) llamafactory==0.9.5 deepspeed==0.20.3 \
		hypothesis pytest -e .
	$(LLAMAFACTORY_VENV)/bin/pip uninstall --yes torchvision
	rm -rf $(LLAMAFACTORY_VENV)/lib/python*/site-packages/torchaudio/lib
	touch $@

test-trl: $(VENV)/dev-ready
	$(RUN) HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 pytest -m "" tests/integrations/trainers/test_trl_scripts.py

# Every trainer under every engine, with and without paraminit.enable().
test-trainers: $(VENV)/dev-ready
	$(RUN) OMP_NUM_THREADS=1 pytest -q -m "" tests/integrations/trainers tests/cli/test_run.py

# Trainer's checkpoint of every engine, resumed under every other. STRIDE=7 runs every seventh pair.
STRIDE ?= 1
.PHONY: test-resuming
test-resuming: $(VENV)/dev-ready
	$(RUN) OMP_NUM_THREADS=1 python -m tests.resuming.sweep $(STRIDE)

# DeepSpeed's own layouts: starting, saving, resuming and planning, at every stage.
.PHONY: test-deepspeed
test-deepspeed: $(VENV)/dev-ready
	$(RUN) OMP_NUM_THREADS=1 pytest -q -n 2 -m slow tests/engines/test_deepspeed_starts.py \
		tests/engines/test_deepspeed_layouts.py tests/resuming/test_deepspeed_layouts.py \
		tests/resuming/test_deepspeed_mismatches.py tests/resuming/test_rank_buffers.py \
		tests/planner/test_zero_keys.py

# test-resuming for load(optimizer=), also with offload and tensor parallelism.
.PHONY: test-resuming-loops
test-resuming-loops: $(VENV)/dev-ready
	$(RUN) OMP_NUM_THREADS=1 python -m tests.resuming.pairs $(STRIDE)

# Random training scripts, with and without paraminit.enable(): make fuzz-trainers SEEDS="200 1000"
SEEDS ?= 0 210
.PHONY: fuzz-trainers
fuzz-trainers: $(VENV)/dev-ready
	$(RUN) OMP_NUM_THREADS=1 python -m tests.integrations.trainers.drawn $(SEEDS)

# transformers imports these libraries if it finds them, which would slow every other test.
LOADERS := timm==1.0.32 sentence-transformers==6.3.0 torchao==0.18.0
.PHONY: test-pretrained
test-pretrained: .venv-pretrained/ready
	OMP_NUM_THREADS=1 .venv-pretrained/bin/python -m pytest -q -m slow tests/weights/deferral tests/resuming/test_own_format.py

.venv-pretrained/ready:
	$(PYTHON) -m venv .venv-pretrained
	.venv-pretrained/bin/pip install -c constraints.txt torch==$(TORCH) $(LOADERS) -e ".[dev]"
	touch $@

# The release of torchtitan that is nearest to its published runs.
.PHONY: benchmark-published
benchmark-published: .venv-published/ready
	.venv-published/bin/python -m benchmarks.published

.venv-published/ready:
	$(PYTHON) -m venv .venv-published
	.venv-published/bin/pip install torch==$(TORCH) torchtitan==0.1.0 tensorboard tyro -e .
	touch $@
