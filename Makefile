PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
BIN := $(VENV)/bin
READY := $(VENV)/.ready
PEERS := $(VENV)/peers
NBVAL := --nbval --nbval-sanitize-with notebooks/sanitize.cfg --timeout 1200
TORCH_VERSIONS ?= 2.11.0 2.14.1
BENCHMARKS ?= planning checkpoint checkpoint_stores many_tensors formats pretrained training sequences experts \
	pipelines embeddings published_steps cpu_steps fitting cluster log explorer

# Every new rank imports parakit. Without cached bytecode it would compile it, too.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup lab demo test test-fast lint test-python test-notebooks test-s3 test-installs test-conda \
	test-versions test-gpu test-sweeps test-zoo soak bench record browser

setup: $(READY)

$(READY): pyproject.toml $(CONSTRAINTS)
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("parakit needs Python 3.11 or newer. Try: make PYTHON=python3.12")'
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -c $(CONSTRAINTS) -e '.[dev]'
	touch $@

lab: setup
	$(BIN)/jupyter lab --ip 127.0.0.1 notebooks/00_tour.ipynb

demo: setup
	$(BIN)/python scripts/demo.py

test: lint test-python test-notebooks

test-fast: setup
	$(BIN)/pytest -q -m 'not slow and not s3 and not install and not sweep'

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-python: browser
	$(BIN)/pytest -q -m 'not s3 and not install and not sweep' --doctest-modules --doctest-glob '*.md' --ignore docs/api.md \
		tests parakit docs

test-notebooks: setup
	$(BIN)/pytest -q $(NBVAL) notebooks

test-s3: setup
	$(BIN)/pytest -q -m s3

# It installs nothing, since a GPU machine has its own torch and may have no network.
test-gpu:
	$(if $(wildcard $(READY)),$(BIN)/python,$(PYTHON)) -m tests.gpu

test-sweeps: setup
	$(BIN)/pytest -q -m sweep

test-zoo: setup
	$(BIN)/python -m tests.zoo

test-installs: setup
	$(BIN)/pytest -q -m install

test-conda:
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv-conda --file environment.yml
	micromamba run --prefix $(CURDIR)/.venv-conda python scripts/demo.py

test-versions: $(TORCH_VERSIONS:%=test-torch-%)
	$(PYTHON) -m tests.across_versions $(TORCH_VERSIONS:%=.venv-torch-%/bin/python)

test-torch-%:
	mkdir -p build && echo 'torch==$*' > build/torch-$*.txt
	$(MAKE) test-python VENV=.venv-torch-$* CONSTRAINTS=build/torch-$*.txt

browser: setup
	@test -n "$$PARAKIT_BROWSER" || command -v chromium || command -v chromium-browser \
		|| command -v google-chrome || command -v google-chrome-stable || $(BIN)/playwright install chromium

soak: setup
	$(BIN)/python -m tests.soak_kills
	$(BIN)/python -m tests.soak_faults

bench: browser $(PEERS)
	for name in $(BENCHMARKS); do PYTHONPATH=$(abspath $(PEERS)) $(BIN)/python -m benchmarks.$$name || exit 1; done

$(PEERS): benchmarks/peers.txt | setup
	rm -rf $@
	$(BIN)/python -m pip install --quiet --no-deps --target $@ -r $<

record: setup
	$(BIN)/python scripts/record_notebooks.py
	$(BIN)/python scripts/write_api.py
