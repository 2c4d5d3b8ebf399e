"""What `make test` does not run must at least keep up with the package's modules."""

import importlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PROGRAMS = sorted([*ROOT.glob("benchmarks/*.py"), *ROOT.glob("scripts/*.py"), *ROOT.glob("tests/soak_*.py")])


@pytest.mark.slow
@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_benchmark_or_script_imports(path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")  # As when one is run.
    assert importlib.import_module(f"{path.parent.name}.{path.stem}").__doc__
