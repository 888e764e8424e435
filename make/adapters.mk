.PHONY: sweep-adapters bench-adapters

sweep-adapters: install ## Hold adapters to PEFT in every family, on six drawn layouts each
	$(PYTHON) -m pytest -q tests/system/adapters --sweep

bench-adapters: install ## Time SmolLM2 with a rank-16 adapter beside the base
	$(PYTHON) -m benchmarks.adapters
