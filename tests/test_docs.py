"""The whole programs in the manual run as they stand."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PROGRAMS = {
    f"{page.name}-{number}": code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(
        re.findall(r"```python\n(import .*?)```", page.read_text("utf-8"), re.S)
    )
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_in_the_manual_runs_on_four_ranks(ranks, name):
    def run():
        names = {"__name__": "manual"}
        exec(PROGRAMS[name], names)
        return names["mw"].rank()

    assert ranks(4).run(run) == [0, 1, 2, 3]
