import gc
import signal
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
# A shell's background job starts with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def shared_data():
    """Outside data sets, kept beside the checkout because they are not ours to ship."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("outside data is absent: expected it at ../shared/data")
    return folder


def pytest_collection_finish():
    gc.freeze()  # or the collector would walk all that was imported, again and again


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Tests that share costly fixtures go to one worker: those of a file, and all of the engines'."""
    for item in items if config.pluginmanager.hasplugin("xdist") else ():
        group = item.path.parent if item.path.parent.name == "engines" else item.path
        item.add_marker(pytest.mark.xdist_group(str(group.relative_to(config.rootpath))))
