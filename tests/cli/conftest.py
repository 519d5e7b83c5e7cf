from types import SimpleNamespace

import pytest

from sglang_wavefill.cli.main import main


@pytest.fixture
def wavefill(capsys):
    def run(command, *more):
        try:
            status = main([*command.split(), *map(str, more)])
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run
