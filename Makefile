PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint benchmark benchmark-learning

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,scout,control-arena]'
	@# The tests' stand-in vLLM server encodes with vllm-lens's own serialiser, which needs no vLLM.
	$(BIN)/pip install --quiet --no-deps --ignore-requires-python --upgrade --target .venv/vllm-lens vllm-lens==1.3.0
	touch $@

demo: install
	$(BIN)/python examples/demo.py

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

benchmark: install
	@# The peers stay out of the product's environment.
	test -d .venv/peers || $(BIN)/pip install --quiet --no-deps --target .venv/peers undercurrent==0.1.0 lmprobe==0.10.3
	PYTHONPATH=$(CURDIR)/.venv/peers $(BIN)/python benchmarks/speed.py $(ARGS)

benchmark-learning: install
	test -d .venv/asreview || $(BIN)/pip install --quiet --no-deps --target .venv/asreview asreview==3.0.8 \
		sqlalchemy sqlalchemy-utils rispy synergy-dataset pyalex requests-cache cattrs url-normalize
	@# ASReview's imports write a cache into the current folder.
	cd .venv/asreview && PYTHONPATH=$(CURDIR):. ../bin/python $(CURDIR)/benchmarks/learning.py $(abspath $(DATA)) $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
