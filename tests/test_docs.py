import re

import pytest

from sglang_wavefill.settings import FIELDS
from tests.helpers import ROOT, run_python

DOCS = ROOT / "docs"


@pytest.mark.full
def test_the_python_examples_run():
    examples = re.findall(r"```python\n(.*?)```", (DOCS / "python.md").read_text(), re.S)
    done = run_python(
        "-c", "".join(examples) + "print(*(list(t.shape) for t in (out, lse, logits)))"
    )
    assert done.stdout == "[2, 8, 128] [2, 8] [2, 128]\n", done.stderr


def test_the_plan_examples_are_what_the_command_prints():
    examples = re.findall(r"\$ wavefill (.*?)\n(.*?)```", (DOCS / "cli.md").read_text(), re.S)
    assert len(examples) == 2
    for command, output in examples:
        assert run_python("-m", "sglang_wavefill", *command.split()).stdout == output


@pytest.mark.parametrize("command", ["ab", "check"])
def test_a_commands_page_names_every_option(command):
    usage = run_python("-m", "sglang_wavefill", command, "--help").stdout.partition("\n\n")[0]
    options, page = re.findall(r"\[(--[\w-]+)", usage), (DOCS / f"{command}.md").read_text()
    assert options and not [option for option in options if f"`{option}" not in page]


def test_every_link_leads_somewhere():
    for page in (*ROOT.glob("*.md"), ROOT / "patches/README.md", *DOCS.glob("*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                assert anchor in [re.sub(r"[^\w-]", "", h.replace(" ", "-")) for h in headings]


def test_the_settings_page_names_every_variable():
    page = (DOCS / "settings.md").read_text()
    assert {*re.findall(r"`(SGLANG_\w+[A-Z])`", page)} == FIELDS.keys()
