import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
TOOLS = Path(sys.executable).parent
LAUNCHERS = {
    "plain": [sys.executable],
    "meshwright": [TOOLS / "meshwright", "run", "-n", "2"],
    "torchrun": [
        TOOLS / "torchrun",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ],
}


def run(launcher, *arguments):
    return subprocess.run([*LAUNCHERS[launcher], *arguments], capture_output=True, text=True)


def test_every_launcher_gives_the_same_losses():
    losses = []
    for launcher in LAUNCHERS:
        result = run(launcher, EXAMPLES / "mlp.py")
        assert result.returncode == 0, result.stderr
        losses.append([float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)])
    assert len(losses[0]) == 10
    assert losses[1:] == [pytest.approx(losses[0], abs=1e-3)] * 2


@pytest.mark.long
def test_fine_tuning_lowers_the_held_out_loss(tmp_path):
    text = tmp_path / "text.txt"
    text.write_text(
        "".join(f"Item {n} costs {n % 7} coins.\n" for n in range(150)), "utf-8-sig", newline="\r\n"
    )
    command = EXAMPLES / "finetune.py", "--text", text, "--checkpoint", tmp_path / "run"
    result = run("meshwright", *command, "--steps", "3")
    assert result.returncode == 0, result.stderr
    before, after = re.search(r"Held-out loss: (\S+) before, (\S+) after", result.stdout).groups()
    assert float(after) < float(before)
    assert result.stdout.count("Plan: ") == result.stdout.count("Sample:") == 1
    assert (tmp_path / "run/export/model.safetensors").exists()


@pytest.mark.long
def test_fine_tuning_resumes_by_itself_and_exports(tmp_path):
    from transformers import pipeline

    command = EXAMPLES / "finetune.py", "--checkpoint", tmp_path, "--steps"
    assert "Resumed" not in run("meshwright", *command, "2").stdout
    result = run("plain", *command, "3")
    assert re.search(r"Resumed .* after step 2\n+step 3/3", result.stdout), result.stderr
    generate = pipeline("text-generation", str(tmp_path / "export"))
    assert generate("The", max_new_tokens=2)[0]["generated_text"].startswith("The")


@pytest.mark.long
def test_the_experts_learn_as_in_one_process():
    losses = [
        [
            float(loss)
            for loss in re.findall(r"loss (\S+)", run(launcher, EXAMPLES / "experts.py").stdout)
        ]
        for launcher in ("plain", "meshwright")
    ]
    assert losses[0][-1] < losses[0][0] / 2
    assert losses[1] == pytest.approx(losses[0], abs=2e-3)


@pytest.mark.long
def test_the_sharded_resnet_evaluates_and_reports_its_traffic():
    result = run("meshwright", EXAMPLES / "resnet_sharded.py", "--epochs=1", "--images=32")
    assert result.returncode == 0, result.stderr
    assert "held-out accuracy" in result.stdout
    assert re.search(r"classifier.1.weight +reduce_scatter +dp +gradients +1", result.stdout)


@pytest.mark.long
@pytest.mark.parametrize(
    ("example", "package", "option"),
    [
        ("classify.py", "transformers", "--epochs=2"),
        ("lora.py", "peft", "--epochs=2"),
        ("diffusion.py", "diffusers", "--steps=40"),
    ],
)
def test_a_model_of_another_library_learns(example, package, option):
    pytest.importorskip(package)
    result = run("meshwright", EXAMPLES / example, option)
    assert result.returncode == 0, result.stderr
    first, second = re.findall(r"\d: loss ([\d.]+)", result.stdout)
    assert float(second) < float(first)
    assert "EagerWarning" not in result.stderr
