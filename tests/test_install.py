"""Installs the package as a user would, and runs it away from the checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.real

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.parametrize(
    "source", [pytest.param("wheel", marks=pytest.mark.long), "git without a compiler"]
)
def test_an_install_runs_the_main_job(source, folders, tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    pip, specjax = (tmp_path / "venv/bin" / name for name in ("pip", "specjax"))
    if source == "wheel":
        run(pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
        run(pip, "install", *tmp_path.glob("*.whl"))
    else:
        no_compiler = os.environ | {"CC": "false", "CXX": "false"}
        run(pip, "install", "--no-cache-dir", f"git+{ROOT.as_uri()}", env=no_compiler)
    models = "--target", folders["llama"], "--draft", folders["near"]
    result = run(specjax, "generate", *models, "--compare", "--json", "Hi", cwd=tmp_path)
    assert json.loads(result.stdout)["identical"] is True
    assert result.stderr.count("slower") == (source != "wheel")
