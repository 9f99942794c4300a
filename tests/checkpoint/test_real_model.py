"""A published model goes all the way: from the hub, through two layouts, to `from_pretrained`."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import meshwright as mw
from tests.checkpoint.support import on_meta

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 2  # before the save, and again after it


def batches():
    text = " ".join(f"Item {n} costs {n % 7} coins." for n in range(80))
    tokens = torch.tensor(AutoTokenizer.from_pretrained(NAME)(text)["input_ids"])
    return [{"input_ids": x, "labels": x} for x in tokens[: 2 * STEPS * 80].view(-1, 5, 16)]


def momentum(module):
    return torch.optim.SGD(module.parameters(), lr=0.002, momentum=0.9)


def train(path, pins):
    config, resumes = AutoConfig.from_pretrained(NAME), mw.has_checkpoint(path)
    module = on_meta(AutoModelForCausalLM.from_config, config, dtype=torch.float32)
    optimizer, strategy = momentum(module), mw.Strategy(**pins)
    model, loader = mw.to_static(
        module, batches(), None, optimizer, strategy, weights=None if resumes else NAME
    )
    state = {"model": model, "optimizer": optimizer, "loader": loader}
    if resumes:
        mw.load(path, state)
    losses = [model(batch).item() for _, batch in zip(range(STEPS), loader, strict=False)]
    mw.export(path / "export", model) if resumes else mw.save(path, state)
    return losses


@pytest.mark.long
def test_a_published_model_trains_resumes_and_exports_as_in_one_process(tmp_path):
    losses = mw.spawn(train, 2, [tmp_path, {"tp": 2}])[0]
    losses += mw.spawn(train, 3, [tmp_path, {"dp": 3, "sharding": 3}])[0]
    reference = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).train()
    optimizer, given = momentum(reference), batches()
    untrained = reference(**given[0]).logits
    for batch, loss in zip(given, losses, strict=True):
        # In float32, PyTorch's log_softmax drops the small terms of a large vocabulary's sum.
        scores = reference(batch["input_ids"]).logits[:, :-1].double()
        expected = torch.nn.functional.cross_entropy(
            scores.flatten(0, 1), batch["labels"][:, 1:].flatten()
        )
        assert loss == pytest.approx(expected.item(), rel=1e-4)
        expected.backward()
        optimizer.step()
        optimizer.zero_grad()
    logits = reference(**given[0]).logits
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "export")(**given[0]).logits
    assert (untrained - logits).abs().max() > 1
    torch.testing.assert_close(exported, logits, rtol=1e-4, atol=1e-3)


@pytest.mark.long
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "google-t5/t5-small"])
def test_old_files_on_the_hub_give_what_from_pretrained_does(name):
    kind = AutoModelForSeq2SeqLM if "t5" in name else AutoModelForCausalLM
    module = on_meta(kind.from_config, AutoConfig.from_pretrained(name))
    mw.load_pretrained(module, name)
    expected = kind.from_pretrained(name).state_dict()
    torch.testing.assert_close(module.state_dict(), expected, rtol=0, atol=0)
