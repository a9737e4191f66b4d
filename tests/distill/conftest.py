import shutil

import pytest

from tests.support.training import MIXED_RUN, train


@pytest.fixture(scope="session")
def rerun(folders):
    """Runs the trained run's command in a folder, with some changes."""

    def run(out, draft="far", **changes):
        return train(folders["llama"], folders[draft], out, **MIXED_RUN | changes)

    return run


@pytest.fixture(scope="session")
def trained(rerun, tmp_path_factory):
    """The folder and the result of one unbroken run. Tests must not change the folder."""
    out = tmp_path_factory.mktemp("runs") / "trained"
    return out, rerun(out)


@pytest.fixture
def copy(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "copy")
