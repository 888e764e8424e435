.PHONY: gpu-check gpu-rehearsal sweep-devices

# It installs nothing, so it runs on a machine's own PyTorch where there is no .venv.
GPU_PYTHON ?= $(firstword $(wildcard $(PYTHON)) $(SYSTEM_PYTHON))

gpu-check: ## Check and time everything that needs a GPU, on one, in ten minutes; PARTS="graphs llama" picks parts
	$(GPU_PYTHON) -m tests.system.devices.gpu_check $(PARTS)

gpu-rehearsal: ## Run the parts of gpu-check on the CPU, at tiny sizes
	$(GPU_PYTHON) -m tests.system.devices.gpu_check --rehearse $(PARTS)

sweep-devices: install ## Run every family padded and without host reads, and more layouts over Gloo
	$(PYTHON) -m pytest -q tests/system/devices --sweep
