import pytest

from treadle.cli import main


@pytest.fixture
def command(capsys):
    """Run a command line, expecting this status. Return stdout, or stderr after a failure."""

    def run(line, status=0):
        if "--check" in line:
            pytest.importorskip("onnxruntime")
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        out, err = capsys.readouterr()
        assert stop.value.code == status, err
        assert status or not err
        return err if status else out

    return run
