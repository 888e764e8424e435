.PHONY: sweep-hosts

sweep-hosts: install ## Run layouts, commands and failures over two and three hosts, in network namespaces
	$(PYTHON) -m pytest -q tests/engine/cluster --sweep
