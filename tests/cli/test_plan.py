import dataclasses
import json

import pytest
import typer
from typer.testing import CliRunner

import meshwright as mw
from meshwright.cli.main import app

CONFIG = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "vocab_size": 1000,
}
SOURCE = """
import torch
from torch import nn

def build(batch=4):
    print("building")
    module = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 8))
    return module, (torch.empty(batch, 8), torch.empty(batch, 8)), nn.MSELoss()

def nothing():
    pass
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(CONFIG), "utf-8-sig")
    (tmp_path / "deep.json").write_text(json.dumps(CONFIG | {"num_hidden_layers": 10**9}))
    (tmp_path / "odd.json").write_text(json.dumps(CONFIG | {"model_type": "lama"}))
    (tmp_path / "model.py").write_text(SOURCE)
    (tmp_path / "own.yaml").write_text("preset: a100-40gb\nper_node: 2")
    return lambda line: CliRunner().invoke(app, ["plan", *line.split()], catch_exceptions=False)


def test_a_configuration_is_planned_shown_saved_and_reported(run):
    result = run(
        "config.json --cluster h100-80gb --nodes 2 --per-node 2 --batch 16 --seq 128 --tp 2 --pp 1 "
        "--precision bf16 --save plan.json --report plan.html"
    )
    assert result.exit_code == 0 and "Building the model" in result.stderr
    wanted = "tokens a second", "utilisation", "layers.*.mlp.up_proj.weight", "optimizer state"
    assert all(words in result.stdout for words in wanted)
    plan = mw.Plan.load("plan.json")
    assert (plan.dp, plan.tp, plan.precision) == (2, 2, "bf16")
    assert plan.tokens_per_second * plan.step_seconds == pytest.approx(16 * 128)
    other = run("config.json --cluster h100-80gb --per-node 4 --batch 8 --seq 128 --plan plan.json")
    assert other.exit_code == 1 and "the batch is int64[8, 128]" in other.stderr


def test_a_function_gets_the_flags_and_json_is_all_that_is_printed(run):
    result = run("model.py:build --cluster own.yaml --batch 6 --json --search mcmc --seed 2")
    plan = json.loads(result.stdout)
    assert plan["dp"] * plan["tp"] * plan["pp"] == 2
    assert plan["samples_per_second"] * plan["step_seconds"] == pytest.approx(6)


def test_every_field_of_a_strategy_is_a_flag():
    flags = {parameter.name for parameter in typer.main.get_command(app).commands["plan"].params}
    assert {field.name for field in dataclasses.fields(mw.Strategy)} <= flags


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("none.json", "There is no file none.json"),
        ("odd.json", "odd.json: model_type is 'lama'"),
        ("deep.json", "more than 20,000 parameter tensors"),
        ("model.py", "model.py:function"),
        ("model.py:built", "It has build, nothing"),
        ("model.py:nothing", "returned a NoneType"),
        ("model.py:build --seq 9", "--seq would have no effect"),
        ("model.py:build --cluster h100", "Did you mean 'h100-80gb'"),
        ("model.py:build --nodes 100000", "at most 131,072 devices"),
        ("model.py:build --search best", "The searches are auto, mcmc"),
        ("model.py:build --tp 3", "tp=3 does not fit"),
        ("model.py:build --memory-limit lots", "memory_limit is 'lots'"),
    ],
)
def test_bad_input_is_named_without_a_traceback(run, line, message):
    result = run(line)
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr


@pytest.mark.long
@pytest.mark.parametrize("name", ["google-t5/t5-small", "microsoft/resnet-50"])
def test_a_name_on_the_hub(run, name):
    assert json.loads(run(f"{name} --batch 64 --json").stdout)["step_seconds"] > 0
