# Every target sets up what it needs in .venv, at the versions in constraints.txt.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
OLDEST ?= .venv-oldest
SBX ?= .venv-sbx
OTHERS ?= .venv-others
NEWEST ?= .venv-newest
NEWEST_PYTHON ?= python3.14
WINDOWS = OMP_NUM_THREADS=1 tests/platforms/wine.sh .venv-wine
ARM = OMP_NUM_THREADS=1 tests/platforms/arm.sh .venv-arm
CORE_TESTS = tests/codecs tests/io tests/storage tests/buffers
# The stored models and SB3's stored pickles hold NumPy 2's objects, so NumPy 1 cannot open them.
OLDEST_TESTS ?= $(CORE_TESTS) tests/gpu tests/distributed/remote \
	--ignore tests/buffers/sb3/test_stored_models.py --ignore tests/buffers/sb3/test_stored_names.py

# Compiling every installed module takes minutes, so Python compiles and keeps those that are imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo lab docs test test-quick test-oldest test-sbx test-others lint test-browser notebooks bench
.PHONY: test-newest test-windows test-arm soak soak-plain soak-checked

demo: $(VENV)/.has-doom
	$(BIN)/sb3buf demo

# It serves the whole checkout, so that links to docs/ resolve. In a container, add LAB_FLAGS=--ip=0.0.0.0.
lab: $(VENV)/.has-all
	$(BIN)/jupyter lab --allow-root --LabApp.default_url=/lab/tree/notebooks/01_capture.ipynb $(LAB_FLAGS)

docs: $(VENV)/.has-dev
	$(BIN)/sphinx-build --fail-on-warning --fresh-env --quiet -c docs/site -d build/doctrees . build/site
	@echo "Open build/site/index.html"

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --nbval notebooks tests

test-quick: $(VENV)/.has-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 -m "not slow and not browser" $(CORE_TESTS)

# SB3 2.7.0 casts rollouts to float32, so it is the oracle for trained weights alone.
test-oldest: $(OLDEST)/.installed
	OMP_NUM_THREADS=1 $(OLDEST)/bin/pytest $(OLDEST_TESTS)
	OMP_NUM_THREADS=1 PYTHONPATH=$(abspath $(OLDEST))/sb3-2.7.0 $(OLDEST)/bin/pytest tests/buffers/sb3/test_training.py

test-newest: $(NEWEST)/.installed
	OMP_NUM_THREADS=1 $(NEWEST)/bin/pytest -n 2 --nbval notebooks tests

# Two tests of estimates need the games, and Wine 8 crashes once torch has raised an error for an unknown device.
test-windows:
	$(WINDOWS) -m pytest tests/codecs tests/io tests/storage tests/buffers/sb3/test_checkpoints.py \
		tests/buffers/sb3/test_training.py::test_off_policy_by_class \
		-k "not on_real_atari and not estimates_for_other_envs and not device_that_torch_does_not_know"
	$(WINDOWS) -m simulation 3 0

test-arm:
	$(ARM) -m pytest tests/codecs tests/storage/test_repair.py
	$(ARM) -m pytest tests/io -k test_stored_
	$(ARM) -m simulation 10 0

test-sbx: $(SBX)/.installed
	$(SBX)/bin/python recipes/sbx_sac.py

test-others: $(VENV)/.has-dev $(OTHERS)/.installed
	OMP_NUM_THREADS=1 PYTHONPATH=$(abspath $(OTHERS)) $(BIN)/pytest tests/buffers/others_cases.py

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers 2
	$(BIN)/lint-imports

test-browser: $(VENV)/.has-dev
	$(BIN)/pytest -m browser

# Two searches side by side, the second with numba checking every index. Each draws its first seed, or takes SEED.
MINUTES ?= 10
SOAK = OMP_NUM_THREADS=1 PYTHONPATH=tests $(BIN)/python -m simulation $(MINUTES) $(SEED)

soak: $(VENV)/.has-dev
	$(MAKE) -j 2 soak-plain soak-checked

soak-plain: $(VENV)/.has-dev
	$(SOAK)

soak-checked: $(VENV)/.has-dev
	NUMBA_BOUNDSCHECK=1 $(SOAK)

notebooks: $(VENV)/.has-dev
	$(BIN)/python notebooks/execute.py
	$(BIN)/python notebooks/overview.py docs/images/overview.png

bench: $(VENV)/.has-dev
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv --upgrade-deps $(VENV)

$(VENV)/.has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --no-compile -c constraints.txt -e ".[$*]"
	touch $@

$(OLDEST)/.installed: pyproject.toml constraints-oldest.txt
	$(PYTHON) -m venv --upgrade-deps $(OLDEST)
	$(OLDEST)/bin/python -m pip install --no-compile -c constraints-oldest.txt -e ".[doom,atari,contrib,remote,video]" \
		hatchling hypothesis pytest pytest-xdist rl_zoo3
	$(OLDEST)/bin/python -m pip install --no-compile --no-deps --upgrade --target $(OLDEST)/sb3-2.7.0 \
		stable-baselines3==2.7.0 sb3-contrib==2.7.0
	touch $@

# torch comes first, or pip takes an old one to suit the cuda extra. That extra then goes, since it holds NumPy back.
$(NEWEST)/.installed: pyproject.toml
	$(NEWEST_PYTHON) -m venv --upgrade-deps $(NEWEST)
	$(NEWEST)/bin/python -m pip install --no-compile --upgrade torch
	$(NEWEST)/bin/python -m pip install --no-compile -e ".[dev]"
	$(NEWEST)/bin/python -m pip uninstall --yes numba-cuda
	$(NEWEST)/bin/python -m pip install --no-compile --upgrade numba numpy
	touch $@

$(SBX)/.installed: pyproject.toml constraints.txt recipes/sbx.txt
	$(PYTHON) -m venv --upgrade-deps $(SBX)
	$(SBX)/bin/python -m pip install --no-compile -c constraints.txt -e . -r recipes/sbx.txt
	touch $@

$(OTHERS)/.installed: tests/others.txt | $(VENV)/.has-dev
	$(BIN)/python -m pip install --no-compile --no-deps --upgrade --target $(OTHERS) -r tests/others.txt
	touch $@
