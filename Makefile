PYTHON ?= python3
BIN := .venv/bin
DEMO_OUT ?= runs/demo-$(shell date +%Y%m%d-%H%M%S)
# Threads that spin while they wait would slow two test processes several times over.
TWO_AT_ONCE := OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: install demo test e2e slow faults lint

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile --constraint constraints.txt --editable '.[dev]'
	@# On every core, which pip does not use. Some packages ship templates that are not Python.
	$(BIN)/python -W ignore -m compileall -qq -j 0 -x /tests/ .venv/lib client platform serve train || true
	touch $@

demo: install
	$(BIN)/python examples/demo.py "$(DEMO_OUT)"

test: install
	$(TWO_AT_ONCE) --ignore tests/e2e --ignore tests/faults

e2e: install
	$(TWO_AT_ONCE) tests/e2e tests/faults -m "not alone and not slow" -k "not test_faults or quick"
	$(BIN)/pytest tests/e2e -m alone

slow: install
	$(TWO_AT_ONCE) tests/e2e -m slow

faults: install
	$(BIN)/pytest tests/faults --verbose

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
