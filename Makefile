# Each target sets up what it needs in .venv. Pass config values as in: make demo ARGS="seed=1 out=runs/other"
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test integration lint bench setup sandbox

demo: setup
	$(BIN)/longrein train out=runs/demo $(ARGS)

test: setup
	$(BIN)/pytest -m "not integration and not containers" $(ARGS)

integration: setup
	$(BIN)/pytest -m "integration and not containers" $(ARGS)
