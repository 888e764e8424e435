.PHONY: sweep-text

sweep-text: install ## Hold more tokenizers to transformers', and more completions to their own ids
	$(PYTHON) -m pytest --sweep -m sweep tests/engine/test_tokenizers.py tests/engine/test_one_story.py
