# Ray has no build for a later one yet.
PYTHON ?= python$(file < .python-version)
# The stages call `python`.
export PATH := $(CURDIR)/.venv/bin:$(PATH)

# Two test files at a time, each with one thread.
PYTEST = OMP_NUM_THREADS=1 .venv/bin/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
# Each trainer pins its own transformers, and LLaMA-Factory libraries that predate Python 3.14.
TRAINER_PYTHON ?= python3.11
TRAINER_TORCH = torch==2.14.1 torchvision==0.29.1
trl = trl==1.21.0
swift = ms-swift==4.6.0 qwen-vl-utils
llamafactory = llamafactory==0.9.5

.PHONY: run flow ui workspace test test-all test-gpu benchmark-gpu test-trainers install

run: workspace
	.venv/bin/dvc repro
	@echo; cat data/run/results.md; echo; echo "The report is in $(CURDIR)/data/run/report.html"

flow: workspace
	.venv/bin/python -m flows.pipeline

ui: workspace
	.venv/bin/visgain ui

workspace: install
	@git rev-parse --git-dir >/dev/null 2>&1 || .venv/bin/dvc config --local core.no_scm true

test: install
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	$(PYTEST) tests/unit

test-all: test
	$(PYTEST) tests/integration tests/hub tests/gpu

test-gpu: install
	$(PYTEST) --numprocesses 8 --dist load tests/gpu

benchmark-gpu: install
	.venv/bin/python -m benchmarks.gpu

test-trainers: install $(foreach name,trl swift llamafactory,.venv-trainers/$(name)/installed)
	.venv/bin/python -m pytest -m trainers

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x .venv/bin/python || $(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

.venv-trainers/%/installed: Makefile
	$(TRAINER_PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet $(TRAINER_TORCH) $($*)
	touch $@
