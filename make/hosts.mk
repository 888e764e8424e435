.PHONY: sweep-hosts sweep-ranks

sweep-hosts: install ## Run layouts, commands and failures over two and three hosts, in network namespaces
	$(PYTHON) -m pytest -q tests/engine/cluster --sweep

sweep-ranks: install ## Run every way for a rank to fail, and hidden states on more layouts
	$(PYTHON) -m pytest -q tests/engine/test_supervision.py tests/engine/test_hidden_states.py --sweep
