import dataclasses
import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
import torch
from torch import nn

import meshwright as mw
from tests.support.planning import gpus, planned, stack

NAME = '<img src=x onerror="alert(1)"></td><script>alert(2)</script>{{ 7*7 }}[bold]'
BROWSER = shutil.which("chromium") or shutil.which("google-chrome")


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    with torch.device("meta"):
        module, batch = nn.Sequential(), (torch.empty(8, 64, 512),) * 2
        module.add_module(NAME, stack(4, 512))
    cluster = gpus(4)
    cluster = dataclasses.replace(cluster, device=dataclasses.replace(cluster.device, name=NAME))
    plan = planned(module, batch, cluster, nn.MSELoss(), pp=2, micro_batches=4, schedule="1f1b")
    path = tmp_path_factory.mktemp("report") / "plan.html"
    plan.report(path)
    return plan, path


def check(plan, source):
    page = Page(source)
    assert not {"script", "img", "link"} & set(page.tags)
    assert not {"src", "href", "onerror"} & page.attributes
    assert f"{NAME}.*.up.weight" in page.text and f"4 x {NAME}" in page.text
    assert page.tags.count("rect") == len(plan.timeline) >= 2 * 4 * 2
    assert page.tags.count("polygon") >= 4
    assert "backward of micro-batch 3 in stage 1" in page.text
    assert plan.alternatives[0].lost in page.text


def test_the_page_is_self_contained_and_names_stay_text(report):
    plan, path = report
    check(plan, path.read_text("utf-8"))
    assert NAME in "".join(plan.details().splitlines())


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium")
def test_a_browser_builds_the_same_page(report, tmp_path):
    plan, path = report
    quiet = ["background-networking", "component-update", "sync", "gpu", "quic"]
    flags = ["--headless", "--no-first-run", f"--user-data-dir={tmp_path}", "--dump-dom"]
    flags += [*(f"--disable-{name}" for name in quiet), *["--no-sandbox"] * (os.geteuid() == 0)]
    shown = subprocess.run(
        [BROWSER, *flags, path.as_uri()], capture_output=True, text=True, check=True, timeout=120
    )
    check(plan, shown.stdout)


def test_an_eager_plan_has_a_page_and_a_file_too(tmp_path):
    plan = mw.Plan(2, 1, 0, eager_reason="it reads a value")
    plan.report(tmp_path / "plan.html")
    plan.save(tmp_path / "plan.json")
    assert "runs eagerly: it reads a value" in (tmp_path / "plan.html").read_text()
    assert mw.Plan.load(tmp_path / "plan.json") == plan
