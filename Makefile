# Each target sets up what it needs in a virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo quick test zoo lint bench gpu docs matrix

# Naming their files spares the imports of all the others.
QUICK_TESTS = $(shell grep -rl 'pytest.mark.quick' tests --include='test_*.py')

demo: $(VENV)/.train
	$(BIN)/python scripts/train.py optimizer=adamw grouping=swin_layer_decay schedule=poly

PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

test: $(VENV)/.dev
	$(PYTEST) -m "not zoo"

zoo: $(VENV)/.dev $(VENV)/openmmlab/.ready $(VENV)/ray/.ready
	RAY_FOR_TESTS=$(abspath $(VENV)/ray) $(PYTEST) -m zoo

# Ray's launcher pins a cloudpickle that joblib refuses, and would load into every Hydra app, so it has its own folder.
$(VENV)/ray/.ready: | $(VENV)/.dev
	$(BIN)/python -m pip install -q --upgrade --target $(@D) ray==2.61.0
	$(BIN)/python -m pip install -q --upgrade --target $(@D) --no-deps hydra-ray-launcher==1.2.2
	touch $@

# The importer's tests read these wheels' configs and constructors. Nothing imports the packages, which need mmcv.
$(VENV)/openmmlab/.ready: | $(VENV)/.dev
	$(BIN)/python -m pip install -q --no-deps --no-compile --upgrade --target $(@D) \
		mmdet==3.3.0 mmsegmentation==1.2.2 mmpretrain==1.2.0
	touch $@

quick: $(VENV)/.dev
	$(BIN)/pytest -q -m quick $(QUICK_TESTS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python scripts/check_names.py

bench: $(VENV)/.dev
	$(BIN)/python scripts/bench.py

gpu: $(VENV)/.dev
	$(BIN)/python scripts/gpu.py

docs: $(VENV)/.train
	$(BIN)/python scripts/reference.py > docs/reference.md

$(VENV)/.train $(VENV)/.dev: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -c constraints.txt -e '.[$(subst .,,$(@F))]'
	touch $@

# The library's tests on the oldest and the newest Python and torch, each with Hydra 1.3 and 1.4.
OLDEST_PYTHON ?= python3.10
OLDEST := .venv-oldest
NEXT_HYDRA := .venv-hydra-1.4
LIBRARY_TESTS := -q -n 2 -m "not zoo" hydra_optim/api.py hydra_optim/registration.py tests/config tests/grouping \
	tests/migration tests/optimizers tests/schedules tests/stages tests/test_own_app.py \
	tests/runs/test_runs.py tests/sweeps tests/launch tests/upgrades tests/structure/test_first_pass.py \
	tests/frameworks/test_fit.py

matrix: $(VENV)/.dev $(OLDEST)/.ready $(NEXT_HYDRA)/.ready
	$(BIN)/pytest $(LIBRARY_TESTS)
	PYTHONPATH=$(abspath $(NEXT_HYDRA)) $(BIN)/pytest $(LIBRARY_TESTS)
	$(OLDEST)/bin/pytest $(LIBRARY_TESTS)
	PYTHONPATH=$(abspath $(NEXT_HYDRA)) $(OLDEST)/bin/pytest $(LIBRARY_TESTS)

$(OLDEST)/.ready: pyproject.toml
	test -x $(OLDEST)/bin/python || $(OLDEST_PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install -q -e ".[joblib,submitit,optuna,mmengine]" torch==2.9.0 torchvision==0.24.0 \
		timm==1.0.32 hydra-core==1.3.8 omegaconf==2.3.1 accelerate bitsandbytes lightning pandas peft psutil schedulefree \
		torchao==0.17.0 tensorboard torchdata transformers pytest pytest-timeout pytest-xdist
	touch $@

# Hydra 1.4 needs the plugins of its own version. All these are pure Python, so one copy serves both environments.
$(NEXT_HYDRA)/.ready: $(VENV)/.dev
	$(BIN)/python -m pip install -q --no-deps --upgrade --target $(NEXT_HYDRA) hydra-core==1.4.0rc3 omegaconf==2.4.1rc2 \
		hydra-joblib-launcher==1.4.0rc3 hydra-submitit-launcher==1.4.0rc3 hydra-optuna-sweeper==1.4.0rc3 optuna==5.1.0 colorlog
	touch $@
