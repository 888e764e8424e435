.PHONY: sweep-fp8

sweep-fp8: install ## Hold every family, in each FP8 scheme and on a drawn layout, to transformers
	$(PYTHON) -m pytest -q tests/checkpoint/test_fp8.py --sweep
