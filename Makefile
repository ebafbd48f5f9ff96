BIN := .venv/bin
SERVER_TESTS := $(BIN)/pytest tests/integration tests/end_to_end
# Without bytecode, each of the hundreds of processes that the tests start would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-unit test-chaos test-shared test-standalone test-slow lint schemas chaos soak bench lock

install: .venv/installed

.venv/created: .python-version
	python=$$(sh ops/find_python.sh) && "$$python" -m venv --clear .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint requirements.lock uv
	touch $@

.venv/installed: .venv/created pyproject.toml requirements.lock
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraint requirements.lock --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/reach demo

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Parallel runs fill each other's waits. The exclusive tests run alone: a worker that is starved of CPU loses their
# short leases.
test: install
	$(MAKE) --no-print-directory --jobs=2 lint test-unit
	$(MAKE) --no-print-directory --jobs=3 test-shared test-standalone test-chaos
	$(SERVER_TESTS) -m exclusive

test-unit: install
	$(BIN)/pytest tests/unit

test-chaos:
	$(BIN)/pytest tests/chaos

test-shared:
	$(SERVER_TESTS) -m 'shared_platform and not (exclusive or slow)'

test-standalone:
	$(SERVER_TESTS) -m 'not (shared_platform or exclusive or slow)'

test-slow: install
	$(SERVER_TESTS) -m slow

schemas: install
	$(BIN)/python -m reach.operations.schema_export schemas

bench: install
	for part in $(or $(ROWS),calls routing scaling replicas large_reply history); do $(BIN)/python ops/bench/$$part.py || exit; done

chaos: install
	PYTHONPATH=tests $(BIN)/python -m chaos $(SEED:%=--seed %) $(INTENTS:%=--intents %) $(FAULTS:%=--faults %) $(BREAK:%=--break %)

soak: install
	PYTHONPATH=tests $(BIN)/python -m chaos.soak $(MINUTES:%=--minutes %)

COMPILE := $(BIN)/uv pip compile --universal --python-version $(file <.python-version) --no-header --no-annotate --quiet

lock: .venv/created
	$(COMPILE) $(UPGRADE:%=--upgrade) pyproject.toml --extra dev --output-file requirements.lock
	printf 'torch\nnumpy\n' | $(COMPILE) $(UPGRADE:%=--upgrade) --group training --excludes - \
		--output-file platform/reach/embedding/training-requirements.lock
