import os
import re
import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "src/laplacer"


def test_with_nowhere_to_cache_kernels_still_run_and_one_warning_names_the_remedy(tmp_path):
    """Files stand where the cache's folders would go, which stops root too."""
    (tmp_path / "__pycache__").touch()
    (tmp_path / "program.py").write_text(
        "from laplacer.jit import cached_njit\n"
        "twice, half = cached_njit()(lambda x: 2 * x), cached_njit()(lambda x: x // 2)\n"
        "print(twice(21), half(21))"
    )
    homeless = os.environ | {"HOME": os.devnull, "XDG_CACHE_HOME": os.devnull, "NUMBA_CACHE_DIR": ""}
    result = subprocess.run(
        [sys.executable, tmp_path / "program.py"], env=homeless, capture_output=True, text=True
    )
    assert (result.stdout, result.stderr.count("Set NUMBA_CACHE_DIR")) == ("42 10\n", 1)


def test_no_kernel_asks_numba_itself_for_a_cache():
    asking = [
        path.name for path in SOURCE.rglob("*.py") if re.search(r"\bcache=True", path.read_text("utf-8"))
    ]
    assert asking == ["jit.py"]
