from types import SimpleNamespace

import pytest


@pytest.fixture
def wavefill(capsys):
    # The engines' tests load this file too, and a server never imports the commands.
    from sglang_wavefill.cli.main import main

    def run(command, *more):
        try:
            status = main([*command.split(), *map(str, more)])
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run
