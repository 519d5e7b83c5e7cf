import re

import pytest

from tests.helpers import ROOT


@pytest.mark.host_only
def test_every_test_that_the_page_names_exists():
    page, files = (ROOT / "docs/testing.md").read_text(), [*(ROOT / "tests").rglob("test_*.py")]
    named = re.findall(r"`([\w/]*)::(test_\w+)`", page)
    assert named and len(named) == page.count("::test_")
    for folder, name in named:
        within = [file for file in files if file.is_relative_to(ROOT / "tests" / folder)]
        assert any(f"def {name}(" in file.read_text() for file in within), (folder, name)
    assert {*re.findall(r"test_\w+\.py", page)} <= {file.name for file in files}
