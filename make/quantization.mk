# Each tool that writes quantised checkpoints has an environment of its own, since they pin transformers differently.
LLMCOMPRESSOR_VERSION := 0.15.0
OLD_LLMCOMPRESSOR := llmcompressor==0.12.0 compressed-tensors==0.17.1 transformers==5.10.1 'huggingface-hub<2' 'tokenizers<0.23' httpx httpcore
AUTO_ROUND_VERSION := 0.16.1
GPTQMODEL_VERSION := 7.7.0
AUTOAWQ_VERSION := 0.2.7.post3
MODELOPT_VERSION := 0.49.0
WRITERS_TORCH := torch==2.13.0
WRITERS := .peers/llmcompressor/installed-$(LLMCOMPRESSOR_VERSION) .peers/auto-round/installed-$(AUTO_ROUND_VERSION) \
	.peers/gptqmodel/installed-$(GPTQMODEL_VERSION) .peers/nvidia-modelopt/installed-$(MODELOPT_VERSION) \
	.peers/llmcompressor/old/installed
WRITTEN := build/quantized
WRITE := -m tests.system.real.writers
PEERS := $(CURDIR)/.peers
# Some tools leave logs in the folder that they run in.
IN_WRITTEN := cd $(WRITTEN) && export PYTHONPATH="$(CURDIR)" &&

.PHONY: sweep-schemes sweep-writers

sweep-schemes: install ## Hold every family, in each quantised scheme and on a drawn layout, to transformers
	$(PYTHON) -m pytest -q tests/checkpoint/test_schemes.py --sweep

# On fewer than three cores, GPTQModel's default number of workers is too low for it to start.
sweep-writers: export TORCHDYNAMO_DISABLE := 1
sweep-writers: install gguf-tools $(WRITERS) $(WRITTEN)/sources/done ## Check the files that llm-compressor, auto-round, GPTQModel and ModelOpt write
	$(IN_WRITTEN) "$(PEERS)/llmcompressor/bin/python" $(WRITE).with_llmcompressor .
	$(IN_WRITTEN) PYTHONPATH="$(PEERS)/llmcompressor/old:$$PYTHONPATH" "$(PEERS)/llmcompressor/bin/python" $(WRITE).with_old_llmcompressor .
	$(IN_WRITTEN) "$(PEERS)/auto-round/bin/python" $(WRITE).with_auto_round .
	$(IN_WRITTEN) GPTQMODEL_CPU_WORKERS=2 "$(PEERS)/gptqmodel/bin/python" $(WRITE).with_gptqmodel .
	$(IN_WRITTEN) "$(PEERS)/nvidia-modelopt/bin/python" $(WRITE).with_modelopt .
	$(PYTHON) -m pytest -q tests/system/real/test_written_checkpoints.py --sweep

$(WRITTEN)/sources/done: | install
	$(PYTHON) $(WRITE).sources $(WRITTEN)
	touch $@

.peers/llmcompressor/installed-$(LLMCOMPRESSOR_VERSION): | install
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(WRITERS_TORCH) llmcompressor==$(LLMCOMPRESSOR_VERSION)
	touch $@

# A release that still groups inputs in act-order. It borrows the later one's other dependencies.
.peers/llmcompressor/old/installed: | .peers/llmcompressor/installed-$(LLMCOMPRESSOR_VERSION)
	.peers/llmcompressor/bin/pip install --quiet --no-deps --upgrade --target $(@D) $(OLD_LLMCOMPRESSOR)
	touch $@

.peers/auto-round/installed-$(AUTO_ROUND_VERSION): | install
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(WRITERS_TORCH) auto-round==$(AUTO_ROUND_VERSION)
	touch $@

# GPTQModel asks for a later PyTorch, and AutoAWQ for an earlier transformers. What is used of them needs neither.
.peers/gptqmodel/installed-$(GPTQMODEL_VERSION): | install
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(WRITERS_TORCH) accelerate datasets defuser device-smi logbar ninja pillow protobuf \
		pypcre requests threadpoolctl tokenicer torchao transformers zstandard
	$(@D)/bin/pip install --quiet --no-deps gptqmodel==$(GPTQMODEL_VERSION) autoawq==$(AUTOAWQ_VERSION)
	touch $@

.peers/nvidia-modelopt/installed-$(MODELOPT_VERSION): | install
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(WRITERS_TORCH) nvidia-modelopt==$(MODELOPT_VERSION) accelerate transformers
	touch $@
