import pytest

from specjax.cli import main


@pytest.fixture
def run(capsys, folders):
    def run(command, *arguments, status=0):
        models = "--target", folders["llama"], "--draft", folders["near"]
        with pytest.raises(SystemExit) as stopped:
            main([command, *map(str, (*models, "--max-new-tokens", 20, *arguments))])
        output = capsys.readouterr()
        assert stopped.value.code == status, output.err
        return output

    return run
