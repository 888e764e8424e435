.PHONY: bench-drafts

bench-drafts: install ## Time n-gram drafts beside plain decoding
	$(PYTHON) -m benchmarks.drafts
