PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin

# Expands to the interpreter's major.minor version, or to nothing if it does not run.
get_version = $(shell $(1) -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null)

# PYTHON is checked unless it is the default and an existing .venv makes it unnecessary.
ifneq ($(origin PYTHON) $(wildcard $(BIN)/pip),file $(BIN)/pip)
ifneq ($(call get_version,$(PYTHON)),$(PYTHON_VERSION))
$(error '$(PYTHON)' is missing or is not Python $(PYTHON_VERSION). Install $(PYTHON_VERSION) from python.org or with `uv python install $(PYTHON_VERSION)`, or pass PYTHON=/path/to/python$(PYTHON_VERSION))
endif
endif

ifneq ($(wildcard .venv/pyvenv.cfg),)
ifneq ($(call get_version,$(BIN)/python),$(PYTHON_VERSION))
$(error .venv does not run Python $(PYTHON_VERSION). Delete it with `rm -r .venv`, then run make again)
endif
endif

PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n 2

.PHONY: quickstart test test-engines

quickstart: .venv/has-onnx
	$(BIN)/nndvs-export onnx -o out/bundle --force
	$(BIN)/nndvs sample -o out/input.mp4 --force
	$(BIN)/nndvs stabilize out/input.mp4 -o out/compare.mp4 --bundle out/bundle --compare --force

test: .venv/has-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(PYTEST) --dist loadgroup -m "not engines"

test-engines: .venv/has-dev
	nndvs/backends/setup_engines.sh
	$(PYTEST) --dist worksteal -m engines

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# Marks that one extra is installed, at the pinned versions.
.venv/has-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --only-binary :all: -c constraints.txt -e ".[$*]"
	touch $@
