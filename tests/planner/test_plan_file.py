import json
from pathlib import Path

import pytest

import meshwright as mw
from tests.support.planning import gpus, plan_stack

FIXTURE = Path(__file__).with_name("plan-1.json")  # of the first version; never write it again


def test_a_saved_plan_comes_back_equal_however_the_file_is_saved(tmp_path):
    plan, path = plan_stack(gpus(4), layers=2), tmp_path / "new" / "plan.json"
    plan.save(path)
    assert mw.Plan.load(path) == plan and plan.alternatives
    tidied = json.dumps(json.loads(path.read_text()), indent=1, sort_keys=True)
    path.write_bytes(tidied.replace("\n", "\r\n").encode("utf-8-sig"))
    assert mw.Plan.load(path) == plan
    assert [item.name for item in path.parent.iterdir()] == ["plan.json"]


def test_the_first_version_opens():
    plan = mw.Plan.load(FIXTURE)
    assert (plan.dp, plan.tp, plan.pp, plan.micro_batches, plan.cluster.ranks) == (1, 2, 2, 3, 4)
    assert mw.comm_analyse(plan).total_bytes == sum(plan.traffic_by_axis.values()) > 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.update(version=2), "version is 2, and this release reads version 1"),
        (lambda t: t.pop("format"), "format is not 'meshwright plan'"),
        (lambda t: t.update(dp="two"), "dp is 'two'.\nExpected a valid integer"),
        (lambda t: t.update(tp=4), "tp is 4, but the recipe is for 2"),
        (lambda t: t.update(step_seconds=-1), "step_seconds is -1"),
        (lambda t: t.update(precision="bf16"), "precision .* does not match its checksum"),
        (lambda t: t.update(shardng=t.pop("sharding")), "shardng.\nDid you mean 'sharding'"),
        (lambda t: t.pop("recipe"), "recipe is missing"),
        (lambda t: t["cluster"].update(ranks="x"), r"cluster\.ranks is 'x'"),
        (lambda t: t["stages"][0].update(peak=1), r"stages\[0\]"),
        (lambda t: t["recipe"]["decisions"]["nodes"].reverse(), "does not match its checksum"),
        (lambda t: t["outline"]["inputs"].pop(), r"outline\.inputs does not list"),
    ],
)
def test_a_wrong_file_is_named_with_its_field(tmp_path, change, message):
    table, path = json.loads(FIXTURE.read_text()), tmp_path / "plan.json"
    change(table)
    path.write_text(json.dumps(table))
    with pytest.raises(mw.PlanError, match=rf"plan\.json: .*{message}"):
        mw.Plan.load(path)


def test_a_file_that_is_cut_short_or_cannot_be_written(tmp_path):
    (tmp_path / "plan.json").write_bytes(FIXTURE.read_bytes()[:500])
    with pytest.raises(mw.PlanError, match="not valid JSON"):
        mw.Plan.load(tmp_path / "plan.json")
    with pytest.raises(mw.StorageError, match="cannot be written"):
        mw.Plan.load(FIXTURE).save(tmp_path / "plan.json" / "within")
