"""Runs `wavefill check` beside an engine, for the tests of each release."""

import json
import os
from importlib import import_module

from sglang_wavefill.deploy import arguments, ask_engine, check
from sglang_wavefill.engines.common.reader import Answer, answer

# With it, transformers would run `remote.py` to get the config's class.
REMOTE = {"model_type": "remote", "auto_map": {"AutoConfig": "remote.Config"}}


def take_launchers_for_ours(monkeypatch):
    """A release's tests have the engine on their path, but none of its programs on PATH."""
    monkeypatch.setattr(check, "why_another_environment", lambda *_, **__: None)


def ask_in_this_process(monkeypatch):
    """A subprocess takes seconds to import the engine, which a release's tests already have."""

    def ask(engine, launch, question, seconds):
        assert question.folder == os.getcwd()
        reader = import_module(engine.reader)
        found = answer(question, reader.parse, reader.read_model)
        return Answer.model_validate_json(found.model_dump_json())

    monkeypatch.setattr(arguments, "ask_engine", ask)
    take_launchers_for_ours(monkeypatch)


def ask_a_subprocess(monkeypatch):
    monkeypatch.setattr(arguments, "ask_engine", ask_engine.ask_engine)
    take_launchers_for_ours(monkeypatch)


def model_in(folder, config):
    """Its own code, if anything runs it, leaves the file `ran` beside the config."""
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "remote.py").write_text(f"open({str(folder / 'ran')!r}, 'w').close()\n")
    return folder


def report_of(wavefill, *words):
    """In this process, the engine may log to our output before the report."""
    out = wavefill("check --json --gpu h100", *words).out
    return json.loads(out[out.index('{\n  "format_version"') :])


def assert_same_nargs(ours, actions):
    """We are the stricter where the engine lets an option go without a value."""
    alike = {None: 1, "?": 1, "*": "+"}
    assert ours == {name: alike.get(actions[name].nargs, actions[name].nargs) for name in ours}
