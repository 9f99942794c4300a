import copy
import json
import warnings

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import meshwright as mw
from tests.checkpoint.support import Net, assert_equal, changing_files, contents, on_meta, refused
from tests.support import models, on_ranks
from tests.support.training import Twins, momentum


def experts():
    """Its files hold each expert apart, and its module holds them fused."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 6, "num_hidden_layers": 1, "vocab_size": 101}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 11}
    return hf.MixtralForCausalLM(hf.MixtralConfig(**sizes, **heads))


def build(name):
    return experts() if name == "experts" else models.build(name)


def publish(module, path, **options):
    with changing_files() as is_mine:
        if is_mine:
            module.save_pretrained(path, **options)


def tensors_in(path):
    return {k: v for file in path.glob("*.safetensors") for k, v in load_file(file).items()}


def everything(module):
    return dict(module.state_dict()) | dict(module.named_buffers())


def logits(module):
    return module.eval()(**models.batches("llama")[0]).logits


@pytest.mark.parametrize("name", [*models.MODELS, "experts"])
@on_ranks(3)
def test_files_of_save_pretrained_are_read_into_shards_and_written_back(name, tmp_path):
    reference = build(name)
    publish(reference, tmp_path / "given", max_shard_size="20KB")
    module = on_meta(build, name)
    with warnings.catch_warnings(action="error"):
        mw.load_pretrained(module, tmp_path / "given")
    assert_equal(everything(module), everything(reference))
    assert len(list(module.parameters())) == len(list(reference.parameters()))
    assert all(p.to_local().numel() < p.numel() for p in module.parameters())
    mw.export(tmp_path / "export", module, max_file_size="20KB" if name != "bert" else "1GB")
    assert_equal(tensors_in(tmp_path / "export"), tensors_in(tmp_path / "given"))
    again = type(reference).from_pretrained(tmp_path / "export")
    assert_equal(everything(again), everything(reference))


@pytest.mark.parametrize("pins", [{"tp": 2}, {"pp": 2}, {"dp": 2, "sharding": 3}], ids=str)
@on_ranks(2)
def test_a_tied_model_from_the_meta_device_trains_and_exports_as_in_one_process(pins, tmp_path):
    reference = models.build("llama", tie_word_embeddings=True)
    publish(reference, tmp_path / "given")
    module = on_meta(models.build, "llama", tie_word_embeddings=True)
    twins = Twins(module, reference=reference, weights=tmp_path / "given", **pins)
    model = twins.train(models.batches("llama")[:2])
    assert module.lm_head.weight is module.model.embed_tokens.weight
    mw.export(tmp_path / "export", model)
    assert "lm_head.weight" not in tensors_in(tmp_path / "export")
    exported = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    torch.testing.assert_close(logits(exported), logits(reference))


@pytest.mark.parametrize("stage", [1, 3])
@on_ranks(3)
def test_weights_load_into_a_model_that_has_already_run(stage, tmp_path):
    reference, module = models.build("gpt2"), models.build("gpt2")
    torch.nn.init.normal_(reference.lm_head.weight)
    publish(reference, tmp_path)
    model, _ = mw.sharded_data_parallel(module, momentum(module), stage)
    logits(model)
    mw.load_pretrained(model, tmp_path)
    torch.testing.assert_close(logits(model), logits(reference))


def with_lora(module, **options):
    config = peft.LoraConfig(r=3, target_modules=["q_proj", "v_proj"], **options)
    return peft.get_peft_model(module, config)


@on_ranks(2)
def test_a_lora_model_from_the_meta_device_starts_as_its_base_and_exports_both(tmp_path):
    base, options = models.build("llama"), {"modules_to_save": ["lm_head"]}
    publish(base, tmp_path / "base")
    module = on_meta(lambda: with_lora(models.build("llama"), **options))
    model, optimizer = mw.sharded_data_parallel(module, momentum(module), weights=tmp_path / "base")
    before = logits(base)
    torch.testing.assert_close(logits(model), before)
    for batch in models.batches("llama"):
        model(**batch).loss.backward()
        optimizer.step()
    expected, path = logits(model), tmp_path / "export"
    assert not torch.allclose(expected, before, atol=1e-3)
    mw.export(path, model)
    again = on_meta(lambda: with_lora(models.build("llama"), **options))
    mw.load_pretrained(again, path)
    assert_equal(everything(again), everything(module))
    for loaded in (
        hf.AutoModelForCausalLM.from_pretrained(path),
        peft.PeftModel.from_pretrained(base, path),
    ):
        torch.testing.assert_close(logits(loaded), expected)
    with refused("Extra there: .*lora_A"):
        mw.load_pretrained(models.build("llama"), path)
    with refused("would add that adapter"):
        mw.export(path, models.build("llama"))


def test_an_adapter_alone_goes_onto_a_base_that_has_values(tmp_path):
    trained = with_lora(models.build("llama"), init_lora_weights=False)
    trained.save_pretrained(tmp_path)
    module = with_lora(models.build("llama"))
    mw.load_pretrained(module, tmp_path)
    assert_equal(logits(module), logits(trained))
    hollow = on_meta(lambda: with_lora(models.build("llama")))
    with refused("Missing there: model.embed_tokens.weight"):
        mw.to_static(hollow, weights=tmp_path)


def test_a_merged_adapter_is_saved_but_not_exported(tmp_path):
    module = with_lora(models.build("llama"))
    module.merge_adapter()
    mw.save(tmp_path, {"model": module})
    with refused("apply it twice"):
        mw.export(tmp_path, module)


def test_the_prefix_of_the_body_is_added_and_removed(tmp_path):
    tied, untied = models.build("gpt2"), models.build("llama")
    torch.nn.init.normal_(tied.lm_head.weight)
    tied.transformer.save_pretrained(tmp_path / "body")
    module = models.build("gpt2")
    mw.load_pretrained(module, tmp_path / "body")
    assert_equal(everything(module), everything(tied))
    untied.save_pretrained(tmp_path / "whole")
    body = hf.LlamaModel(untied.config)
    with pytest.warns(mw.CheckpointWarning, match="Extra there: lm_head.weight"):
        mw.load_pretrained(body, tmp_path / "whole")
    assert_equal(everything(body), everything(untied.model))


def test_a_new_head_is_initialised_and_the_rest_is_kept(tmp_path):
    given = models.build("bert")
    given.save_pretrained(tmp_path)
    module = on_meta(hf.BertForSequenceClassification, given.config)
    with refused("Missing there: bert.pooler.dense.weight"):
        mw.load_pretrained(module, tmp_path)
    with pytest.warns(mw.CheckpointWarning, match=r"classifier.weight.*cls.predictions"):
        mw.to_static(module, weights=tmp_path)
    assert_equal(everything(module.bert.encoder), everything(given.bert.encoder))
    assert 0.01 < module.classifier.weight.std() < 0.03
    assert not module.classifier.bias.any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_hidden_layers": 1}, "Extra there: model.layers.1"),
        ({"attention_bias": False}, "Extra there: model.layers.0.self_attn.k_proj.bias"),
        ({"vocab_size": 99}, r"has shape \(99, 32\), but \(101, 32\)"),
        ({"tie_word_embeddings": True}, "are tied, but differ"),
    ],
)
def test_weights_of_another_model_are_refused(options, message, tmp_path):
    models.build("llama", attention_bias=True).save_pretrained(tmp_path)
    module = on_meta(models.build, "llama", **{"attention_bias": True} | options)
    with refused(message):
        mw.to_static(module, weights=tmp_path)
    assert all(parameter.is_meta for parameter in module.parameters())


def test_a_missing_expert_is_refused(tmp_path):
    experts().save_pretrained(tmp_path)
    kept = {k: v for k, v in tensors_in(tmp_path).items() if "experts.4.w1" not in k}
    save_file(kept, tmp_path / "model.safetensors")
    with refused("cannot convert .*experts"):
        mw.load_pretrained(experts(), tmp_path)


def point_to(name):
    def change(path):
        index = json.loads((path / "model.safetensors.index.json").read_text())
        index["weight_map"]["last.bias"] = name
        (path / "model.safetensors.index.json").write_text(json.dumps(index))

    return change


def second(path):
    return next(path.glob("model-00002-*"))


FAULTS = {
    "missing": (lambda p: second(p).unlink(), "model-00002"),
    "cut": (lambda p: second(p).write_bytes(second(p).read_bytes()[:-1]), "model-00002"),
    "pointer": (lambda p: second(p).write_text("version https://git-lfs"), "model-00002"),
    "outside": (point_to("../model.safetensors"), "no safetensors file beside it"),
    "elsewhere": (point_to("model-00002-of-00003.safetensors"), "lacks last.bias"),
    "no index": (lambda p: (p / "model.safetensors.index.json").unlink(), "no tensors in"),
    "bad index": (lambda p: (p / "model.safetensors.index.json").write_text("[]"), "weight_map"),
}


@pytest.mark.parametrize("fault", FAULTS)
@on_ranks(2)
def test_damaged_weights_are_refused_and_the_model_stays(fault, tmp_path):
    mw.export(tmp_path, Net(), max_file_size=800)
    with changing_files() as is_mine:
        if is_mine:
            FAULTS[fault][0](tmp_path)
    module = Net()
    before = copy.deepcopy(module.state_dict())
    with refused(FAULTS[fault][1]):
        mw.load_pretrained(module, tmp_path)
    assert_equal(module.state_dict(), before)


def test_missing_and_extra_keys_are_an_error_unless_allowed(tmp_path):
    given = {"weight": torch.ones(2, 3, dtype=torch.bfloat16), "other": torch.ones(1)}
    save_file(given, tmp_path / "own.safetensors")
    layer = torch.nn.Linear(3, 2)
    with refused("Missing there: bias. Extra there: other"):
        mw.load_pretrained(layer, tmp_path / "own.safetensors")
    bias = layer.bias.clone()
    with pytest.warns(mw.CheckpointWarning, match="bias"):
        mw.load_pretrained(layer, tmp_path / "own.safetensors", strict=False)
    assert_equal([layer.weight, layer.bias], [torch.ones(2, 3), bias])


@on_ranks(2)
def test_ranks_may_read_copies_but_not_different_weights(tmp_path):
    torch.manual_seed(0)
    first, other, module = Net(), Net(), Net()
    for name, given in ("0", first), ("1", first), ("2", other):
        mw.export(tmp_path / name, given)
    mw.load_pretrained(module, tmp_path / str(mw.rank()))
    assert_equal(module.state_dict(), first.state_dict())
    with refused("see different weights"):
        mw.load_pretrained(module, tmp_path / str(mw.rank() + 1))


def test_an_export_replaces_earlier_weights_and_nothing_else(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "other.safetensors").write_text("mine")
    own = contents(tmp_path)
    for size, count in (800, 4), (800, 4), ("1MB", 1), (800, 4), (1200, 3):
        given, module = Net(), Net()
        mw.export(tmp_path, torch.compile(given, backend="eager"), size)
        mw.load_pretrained(module, tmp_path)
        assert_equal(module.state_dict(), given.state_dict())
        assert own.items() <= contents(tmp_path).items()
        assert len(list(tmp_path.iterdir())) == len(own) + count


def test_a_name_is_fetched_from_the_hub_and_only_the_needed_files(tmp_path, monkeypatch):
    given, module, asked = Net(), Net(), []
    mw.export(tmp_path, given, max_file_size=800)

    def download(name, allow_patterns, revision=None):
        if name != "someone/net":
            raise OSError("no such model")
        asked.append((revision, allow_patterns))
        return str(tmp_path)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    mw.load_pretrained(module, "someone/net")
    assert_equal(module.state_dict(), given.state_dict())
    assert asked[1] == (tmp_path.name, sorted(file.name for file in tmp_path.glob("model-*")))
    with pytest.raises(FileNotFoundError, match=r"typo is no folder here.*no such model"):
        mw.load_pretrained(module, "typo")
    with pytest.raises(FileNotFoundError, match=r"Cannot read .*typo"):
        mw.load_pretrained(module, "./typo")
