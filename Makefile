PYTHON ?= python3
BIN := .venv/bin
# The tests start hundreds of processes, and without bytecode each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo drill keywords shapes test test-slow test-newest-python test-services test-trainers test-readers test-deploy lint

# The demo's corpus is the source of Python's standard library, which every machine that gets this far has.
demo: .venv/installed
	$(BIN)/python examples/demo.py scratch/demo

# The first tier, to run often. It takes 6 to 12 minutes on 2 cores.
test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# The second tier. These tests wait for clusters and timeouts so often that a third process shortens the run.
test-slow: .venv/installed-dev
	$(BIN)/pytest -m 'slow and not services and not trainers' --numprocesses 3 --dist loadfile

# The local cluster under the newest Python that we support, which includes a job on two workers.
# These are the tests of how processes start and end. `make test-slow` runs them too, with the rest of their file.
test-newest-python: .python314/installed
	.python314/venv/bin/pytest -m 'not services' tests/flows/runtime/test_local_cluster.py \
		-k 'leaves_nothing or two_workers or killed_worker or main_guard or event_loop or (stopped_run and 15)'

# The tests that need PyTorch, a heavy peer, Chromium, PostgreSQL, MariaDB or an S3 server. They start and stop the servers, on loopback.
test-services: .venv/installed-services .services/bin/weed
	PATH="$(CURDIR)/.services/bin:$$PATH" $(BIN)/pytest -m services --numprocesses 2 --dist loadfile

# Tiny models under transformers' and TRL's trainers, and every stock chat template in TRL.
test-trainers: .venv/installed-trainers
	OMP_NUM_THREADS=1 $(BIN)/pytest -m trainers --numprocesses 2

# The output in Spark 3.5 and 4, fastparquet, pyarrow 15, DuckDB, Polars and datasets. Spark needs Java 17.
test-readers: .venv/installed-dev $(foreach name,spark3 spark4 fastparquet pyarrow15,scratch/readers/$(name)/installed)
	$(BIN)/pytest -m readers

# The chart on a real API server, its pods as containers of the real image, and the DAG in Airflow.
# All listen on loopback, or in network namespaces of their own. It needs root, and Debian's packages.
test-deploy: .venv/installed-dev .services/bin/weed .deploy/installed .deploy/image
	PATH="$(CURDIR)/.deploy/tools/bin:$(CURDIR)/.services/bin:$$PATH" $(BIN)/pytest -m deploy

# 1,000 faults at seeded moments in real runs. It takes some hours, and builds its corpus with apt-get.
drill: .venv/installed-dev .services/bin/weed
	PATH="$(CURDIR)/.services/bin:$$PATH" $(BIN)/python benchmarks/drill.py

# 240 seeded shapes of data through every command, each under a tight memory ceiling. It takes about an hour.
shapes: .venv/installed-dev
	$(BIN)/python benchmarks/shapes.py

# The typed keywords of the Python functions, after a change to the settings.
keywords: .venv/installed
	$(BIN)/python tests/write_keywords.py

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "tokenmill needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

# Most modules of these packages are never imported, so compiling them all would take longer than it saves.
.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	touch $@ .venv/installed

.venv/installed-services: .venv/installed-dev
	$(BIN)/pip install --quiet --no-compile --editable '.[dev,services]'
	touch $@

.venv/installed-trainers: .venv/installed-services
	$(BIN)/pip install --quiet --no-compile --editable '.[dev,services,trainers]'
	touch $@

READER_spark3 := 'pyspark==3.5.*'
READER_spark4 := 'pyspark==4.*'
READER_fastparquet := fastparquet
READER_pyarrow15 := 'pyarrow==15.*' 'numpy<2'

scratch/readers/%/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(READER_$*)
	touch $@

.services/bin/weed:
	@command -v micromamba > /dev/null || { echo "These tests need micromamba, to install SeaweedFS."; exit 1; }
	micromamba create --yes --quiet --prefix $(CURDIR)/.services --override-channels --channel conda-forge seaweedfs

.python314/conda/bin/python:
	@command -v micromamba > /dev/null || { echo "These tests need micromamba, to install Python 3.14."; exit 1; }
	micromamba create --yes --quiet --prefix $(CURDIR)/.python314/conda --override-channels --channel conda-forge python=3.14

.python314/installed: pyproject.toml | .python314/conda/bin/python
	.python314/conda/bin/python -m venv .python314/venv
	.python314/venv/bin/pip install --quiet --no-compile --editable . pytest pytest-timeout
	touch $@

.deploy/image: deploy/Dockerfile deploy/compile_kernels.py pyproject.toml $(shell find flows tasks tokenmill -name '*.py')
	tests/deploy/build_image.sh $@

.deploy/installed: | .services/bin/weed
	micromamba create --yes --quiet --prefix $(CURDIR)/.deploy/tools --override-channels --channel conda-forge \
		etcd kubernetes-client kubernetes-helm kubernetes-server openssl
	$(PYTHON) -m venv .deploy/venv
	.deploy/venv/bin/pip install --quiet 'apache-airflow>=3,<4' hera
	.deploy/venv/bin/pip install --quiet --no-deps --upgrade --target .deploy/dask dask-kubernetes
	touch $@
