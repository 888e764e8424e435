.PHONY: fuzz
FUZZ_INPUT ?= --seconds 240

fuzz: install ## Fuzz the readers of files, requests and messages for four minutes; FUZZ_INPUT="--help" lists the options
	$(PYTHON) -m tests.system.input.fuzz $(FUZZ_INPUT)
