import pytest

from specjax.cli import main


@pytest.fixture
def run(capsys, folders):
    """Runs a command. The draft is not quantised, so its programs are those of other tests."""

    def run(command, *arguments, status=0):
        models = "--target", folders["llama"], "--draft", folders["near"], "--draft-quantize=none"
        with pytest.raises(SystemExit) as stopped:
            main([command, *map(str, (*models, "--max-new-tokens", 20, *arguments))])
        output = capsys.readouterr()
        assert stopped.value.code == status, output.err
        return output

    return run
