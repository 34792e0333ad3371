import pytest
from forked import started


@pytest.fixture(scope="session", autouse=True)
def ranks_in_the_background(request, tmp_path_factory):
    """They run the selected tests that name one of their module's `CHECKS`, while the others run here."""
    chosen = [item for item in request.session.items if "results" in item.fixturenames]
    checks = [(item.path, item.callspec.params["name"]) for item in chosen if hasattr(item.module, "CHECKS")]
    with started(checks, tmp_path_factory.mktemp("ranks")) as outcomes:
        yield outcomes


@pytest.fixture
def results(ranks_in_the_background):
    return ranks_in_the_background()
