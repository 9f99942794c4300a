import re

import peft
import pytest
import torch
from typer.testing import CliRunner

import meshwright as mw
from meshwright.checkpoint import progress
from meshwright.cli.main import app
from tests.checkpoint.support import Net, Run, contents
from tests.checkpoint.test_hugging_face import build
from tests.support.training import momentum


def command(*arguments, code=0):
    result = CliRunner().invoke(app, ["checkpoint", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def test_show_lists_the_entries(tmp_path):
    mw.save(tmp_path, Run("plain").train(4).state | {"step": 4, "[red]": "\x1b[2J"})
    text = command("show", tmp_path, "--tensors")
    for line in (
        r"format 1, \S+ kB, saved by 1 rank at 20",
        r"model +model +10 +\S+ kB +Net",
        r"optimizer +optimizer .* AdamW",
        "loader +loader +epoch 2, after batch 1",
        "step +value +4",
        r"\[red\] +value +'\\x1b\[2J'",
        r"model/weights/first.weight +float32\[14, 5\] +1 ",
    ):
        assert re.search(line, text), text


def test_verify_shows_progress_and_names_a_damaged_file(tmp_path, monkeypatch):
    mw.save(tmp_path, {"model": Net()})
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    assert re.search(r"checking .*: (\S+ kB) of \1\n.* is intact", command("verify", tmp_path))
    path = next(tmp_path.glob("*/rank-*"))
    path.write_bytes(path.read_bytes()[:-1] + b"!")
    assert f"{path} is damaged" in command("verify", tmp_path, code=1)
    assert f"{path} is damaged" in command("export", tmp_path, tmp_path / "out", code=1)
    assert not contents(tmp_path / "out")
    assert "no checkpoint in" in command("show", tmp_path / "out", code=1)


def save_and_export(name, path):
    module = build(name.removeprefix("lora "))
    if name.startswith("lora"):
        module = peft.get_peft_model(module, peft.LoraConfig(r=2, target_modules=["q_proj"]))
    model, _ = mw.sharded_data_parallel(module, momentum(module))
    mw.save(path / "checkpoint", {"model": model})
    mw.export(path / "live", model, "30KB")


@pytest.mark.parametrize("name", ["gpt2", "vit", "experts", "lora llama"])
def test_export_writes_what_the_job_would_have(ranks, name, tmp_path):
    ranks(3).run(save_and_export, name, tmp_path)
    command("export", tmp_path / "checkpoint", tmp_path / "later", "--max-file-size", "30KB")
    live, later = (contents(tmp_path / each).items() for each in ("live", "later"))
    assert {path.name: data for path, data in live} == {path.name: data for path, data in later}


def test_export_asks_which_of_several_models_and_may_write_beside_the_checkpoint(tmp_path):
    student, module = Net(), Net()
    mw.save(tmp_path, {"teacher": Net(), "student": student})
    assert "are: teacher, student" in command("export", tmp_path, tmp_path, code=1)
    assert "'lots'" in command("export", tmp_path, tmp_path, "--max-file-size=lots", code=1)
    command("export", tmp_path, tmp_path, "--model", "student")
    mw.load_pretrained(module, tmp_path)
    assert torch.equal(module.last.weight, student.last.weight)
