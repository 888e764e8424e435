SYSTEM_PYTHON ?= python3
PYTHON := .venv/bin/python
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
NATIVE_SOURCES := CMakeLists.txt $(shell find csrc -type f)
# A file's tests share engines and servers, so they stay on one worker. A worker may hold a real model, hence the cap.
PYTEST_IN_PARALLEL := $(PYTHON) -m pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile

.DEFAULT_GOAL := help
.PHONY: help install run test test-quick lint format flags

help: ## List the targets
	@grep -hE '^[a-z0-9-]+:.*## ' $(MAKEFILE_LIST) | sed -E 's/:.*## /\t/' | sort | expand -t 20

install: .venv/.built ## Make .venv with the tested versions, and compile the kernels

# CMake looks for the compiler and Python's headers here, so that nobody downloads PyTorch only to learn that they lack one.
.venv/.dependencies: constraints.txt
	test -x .venv/bin/pip || $(SYSTEM_PYTHON) make/create_venv.py .venv
	$(PYTHON) -m pip install --quiet --constraint constraints.txt scikit-build-core nanobind cmake ninja
	@PATH="$(CURDIR)/.venv/bin:$$PATH" cmake --fresh -S . -B build/probe -G Ninja -DPython_EXECUTABLE="$(CURDIR)/$(PYTHON)" > /dev/null
	touch $@

.venv/.built: .venv/.dependencies pyproject.toml $(NATIVE_SOURCES)
	@echo "Installing the dependencies and compiling the kernels. The first time, this takes some minutes."
	$(PYTHON) -m pip install --quiet --constraint constraints.txt --no-build-isolation --editable '.[test]'
	@# As pip does for a wheel. Under PYTHONDONTWRITEBYTECODE, every start would otherwise compile the source again.
	$(PYTHON) -m compileall -q src
	touch $@

run: install ## Stream an answer from a real model on two ranks
	.venv/bin/seamline generate $(MODEL) --tp-size 2 --chat --temperature 0 --prompt "Why is the sky blue?"

test: install ## Run the linters, the C++ tests under the sanitizers, and the Python tests
	$(MAKE) --jobs 3 --output-sync --no-print-directory lint check-headers test-native
	$(PYTEST_IN_PARALLEL)

test-quick: install ## Run the tests that need no network and are not marked slow: about three minutes on two cores
	HF_HUB_OFFLINE=1 $(PYTEST_IN_PARALLEL) -m "not real and not slow"

lint: install ## Run ruff, mypy and import-linter
	.venv/bin/ruff format --check .
	.venv/bin/ruff check .
	.venv/bin/mypy
	.venv/bin/lint-imports

format: install ## Format the Python code
	.venv/bin/ruff format .

flags: install ## Write docs/flags.md from the flags' definitions
	$(PYTHON) -m tests.cli.test_flag_reference

include $(wildcard make/*.mk)
