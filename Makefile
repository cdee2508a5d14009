BIN := .venv/bin
PYTHON_VERSION := $(shell cat .python-version)

# The first candidate that runs and has that version, unless PYTHON is given. A pyenv shim can
# exist and still fail to run, so pyenv's and uv's installations are also tried directly.
CANDIDATES = python$(PYTHON_VERSION) python3 python \
	"$${PYENV_ROOT:-$$HOME/.pyenv}"/versions/$(PYTHON_VERSION)*/bin/python \
	"$$(uv python find --system $(PYTHON_VERSION) 2>/dev/null)" \
	$(addsuffix /python$(PYTHON_VERSION),/usr/local/bin /usr/bin /opt/homebrew/bin)
PYTHON ?= $(shell for python in $(CANDIDATES); do \
	"$$python" -V 2>/dev/null | grep -q ' $(PYTHON_VERSION)\.' && echo "$$python" && break; done)
CREATE_VENV = "$(or $(PYTHON),$(error Python $(PYTHON_VERSION) was not found: run \
	`uv python install $(PYTHON_VERSION)` or `pyenv install $(PYTHON_VERSION)`, or use 3.12 or \
	3.13 with `make PYTHON=python3.12`))" -m venv --clear

.PHONY: corpus run test oracles lint fuzz atoms tracer triton bench screenshots reference

run: .venv/.run
	$(BIN)/cute-inspect

# The tests start Python hundreds of times, and each start would recompile the modules.
unexport PYTHONDONTWRITEBYTECODE

test: .venv/.dev .venv/.precompiled
	$(BIN)/python -m pytest -q -n 5 --dist worksteal -m 'not slow'

oracles: .venv/.dev .venv/.precompiled
	$(BIN)/python -m pytest -q -n 2 -m slow

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

fuzz: .venv/.dev .venv/.precompiled
	CASES=3000 $(BIN)/python -m pytest -q -s --timeout 0 \
		tests/layouts/algebra/test_random_operations.py \
		tests/layouts/syntax/test_fuzz.py \
		tests/layouts/frontend/test_random_programs.py tests/layouts/frontend/test_dynamic_algebra.py \
		tests/layouts/kernels/analysis/test_costs.py::test_damaged_ptx_never_crashes \
		tests/layouts/triton/test_encodings.py::test_damaged_types_never_crash \
		tests/inspector/tui/test_terminal.py::test_random_keys

atoms: .venv/.dev .venv/cutlass
	$(BIN)/python -m tests.tools.compare_atoms

# The recorder uses private DSL names, so it is tested on the oldest and newest DSL versions.
tracer: .venv/.dev .venv/dsl-4.7.1 .venv/dsl-4.9.0
	for python in .venv/dsl-*/bin/python; do \
		AUDIT_PYTHON=$$PWD/$$python $(BIN)/python -m pytest -q -n 2 tests/layouts/kernels/test_script_audits.py || exit; done
	.venv/dsl-4.9.0/bin/python -m pip install -q -e '.[dev]'
	.venv/dsl-4.9.0/bin/python -m pytest -q tests/layouts/render/test_notebook.py

triton: .venv/.dev .venv/triton
	.venv/triton/bin/python tests/tools/record_triton_layouts.py 3000 > .venv/triton/layouts.jsonl
	TRITON_ANSWERS=.venv/triton/layouts.jsonl $(BIN)/python -m pytest -q tests/layouts/triton/test_encodings.py

bench: .venv/.bench
	$(BIN)/python -m tests.benchmarks

# It needs nvcc, checkouts in $CUTLASS, $FLASH_ATTENTION and $QUACK, and in $AUDIT_PYTHON a Python
# with torch, triton, einops and apache-tvm-ffi.
corpus: .venv/.dev
	$(BIN)/python -m tests.tools.scan_corpus
	$(BIN)/python -m tests.tools.audit_corpus
	$(BIN)/python -m tests.tools.sync_deletions

screenshots: .venv/.bench
	$(BIN)/python -m tests.tools.screenshots
	WRITE_SNAPSHOTS=1 $(BIN)/python -m pytest -q tests/inspector/tui/test_snapshots.py

reference: .venv/.dev
	$(BIN)/python -m tests.tools.operations_reference

# The version in the name rebuilds an environment that was made for another.
VENV := .venv/.python-$(PYTHON_VERSION)

$(VENV):
	$(CREATE_VENV) .venv
	touch $@

.venv/.run: pyproject.toml $(VENV)
	$(BIN)/python -m pip install -q -e .
	touch $@

.venv/.dev: pyproject.toml $(VENV)
	$(BIN)/python -m pip install -q -e '.[dev]'
	touch $@

# CuTe's C++ headers, which tests compile against. The package's Python parts are not used.
.venv/cutlass: $(VENV)
	$(BIN)/python -m pip install -q --no-deps --no-compile --target $@ nvidia-cutlass==4.2.0.0

.venv/.precompiled: .venv/cutlass | .venv/.dev
	CUTLASS= $(BIN)/python -m tests.oracles.cpp
	touch $@

.venv/triton: $(VENV)
	$(CREATE_VENV) $@
	$@/bin/python -m pip install -q triton==3.9.0

.venv/dsl-%: $(VENV)
	$(CREATE_VENV) $@
	$@/bin/python -m pip install -q nvidia-cutlass-dsl==$* torch numpy

.venv/.bench: pyproject.toml $(VENV)
	$(BIN)/python -m pip install -q -e '.[dev,bench]'
	touch $@
