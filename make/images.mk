.PHONY: sweep-images bench-images

sweep-images: install ## Hold images to transformers for every family on every layout of the tests
	$(PYTHON) -m pytest --sweep tests/vision/test_engine.py

bench-images: install ## Time the vision tower beside transformers'; BENCH="--help" lists the options
	$(PYTHON) -m benchmarks.images $(BENCH)
