import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("source", ["def test_it(): pytest.skip('no lamp')", "pytest.importorskip('no_lamp')"])
def test_a_skip_fails_unless_it_is_excused(source, tmp_path):
    (tmp_path / "test_skips.py").write_text(f"import pytest\n{source}\n")
    (tmp_path / "test_passes.py").write_text("def test_it(): pass\n")
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

    def run(reason):
        command = [sys.executable, "-m", "pytest", "-p", "strict_skips", f"--may-skip={reason}"]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    assert run("no.lamp").returncode == 0
    refused = run("no oil")
    assert refused.returncode != 0
    assert "CI must run this test" in refused.stdout
