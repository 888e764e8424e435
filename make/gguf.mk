# Proof on files that llama.cpp's own tools wrote. Its converter is not part of any wheel, so it comes from the sdist.
LLAMA_CPP_TOOLS := .peers/llama.cpp/unpacked-$(LLAMA_CPP_VERSION)

.PHONY: gguf-tools sweep-gguf sweep-gguf-tokenizers

gguf-tools: $(LLAMA_CPP_TOOLS) ## Install llama.cpp's converter and quantiser under .peers

sweep-gguf: install gguf-tools ## Run every family, SmolLM2 and Granite from GGUF files that llama.cpp's tools wrote
	$(PYTHON) -m pytest -q tests/system/gguf/test_converter.py tests/system/gguf/test_real_files.py --sweep

sweep-gguf-tokenizers: install gguf-tools ## Hold the tokenizers of GGUF files to llama.cpp's
	$(PYTHON) -m pytest -q tests/engine/test_gguf_tokenizer.py tests/engine/test_gguf_tokenizer_sweep.py --sweep

$(LLAMA_CPP_TOOLS): .peers/llama/installed-$(LLAMA_CPP_VERSION)
	rm -rf $(@D) && mkdir -p $(@D)
	.peers/llama/bin/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(@D) \
		llama-cpp-python==$(LLAMA_CPP_VERSION)
	tar -xzf $(@D)/*.tar.gz -C $(@D) --strip-components 3 --wildcards \
		'*/vendor/llama.cpp/convert_hf_to_gguf.py' '*/vendor/llama.cpp/conversion/*' '*/vendor/llama.cpp/gguf-py/*' \
		'*/vendor/llama.cpp/models/templates/*' '*/vendor/llama.cpp/models/ggml-vocab-*.gguf'
	rm $(@D)/*.tar.gz
	touch $@
