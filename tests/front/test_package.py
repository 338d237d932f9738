import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def test_the_wheel_holds_every_module_under_one_name(tmp_path):
    for name in ("tokenmill", "flows", "tasks"):
        shutil.copytree(ROOT / name, tmp_path / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    # This builds the sdist, and the wheel from that.
    subprocess.run([sys.executable, "-m", "build", "--no-isolation"], cwd=tmp_path, capture_output=True, check=True)

    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        held = {name for name in wheel.namelist() if ".dist-info/" not in name}
    wanted = {
        str(path.relative_to(ROOT))
        for glob in ("*.py", "api/*.py", "feed/*.py", "py.typed")
        for path in ROOT.glob(f"tokenmill/{glob}")
    }
    wanted |= {
        f"tokenmill/{path.relative_to(ROOT)}"
        for glob in ("flows/**/*.py", "flows/monitor/pages/*.html", "tasks/**/*.py")
        for path in ROOT.glob(glob)
    }
    assert held == wanted


def test_importing_every_module_changes_nothing_for_the_whole_process():
    """The preloads are left out. Only the fork server of a local cluster imports them."""
    program = """
import csv, gc, importlib, os, pkgutil, signal, sys
import distributed, numba, pandas, sqlalchemy, tokenmill
from transformers import Trainer, trainer_utils

def state():
    return csv.field_size_limit(), gc.get_threshold(), [*sys.meta_path], {**os.environ}, signal.getsignal(signal.SIGINT)

before = state()
for module in pkgutil.walk_packages(tokenmill.__path__, "tokenmill."):
    if not module.name.endswith(("__main__", "preload", "preload_kernels", "tensors")):
        importlib.import_module(module.name)
assert state() == before
"""
    subprocess.run([sys.executable, "-c", program], check=True)
