import pytest
from forked import outcomes


@pytest.fixture(scope="session")
def results(request, tmp_path_factory):
    """Of the selected tests that ask for it. Each names one of its module's `CHECKS`."""
    chosen = [item for item in request.session.items if "results" in item.fixturenames]
    checks = [(item.path, item.callspec.params["name"]) for item in chosen if hasattr(item.module, "CHECKS")]
    return outcomes(checks, tmp_path_factory.mktemp("ranks"))
