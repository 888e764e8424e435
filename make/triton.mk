.PHONY: sweep-triton

sweep-triton: install ## Run every Triton kernel and tiny model in the interpreter, and compile them for an H100
	.venv/bin/pytest tests/kernels/triton --sweep -m sweep
