"""Small versions of real models, with padded batches and ignored labels. No size divides evenly."""

import torch
import transformers as hf

VOCABULARY = 101


def _text(generator, samples, length):
    tokens = torch.randint(3, VOCABULARY, (samples, length), generator=generator)
    lengths = torch.randint(3, length + 1, (samples, 1), generator=generator)
    mask = (torch.arange(length) < lengths).long()
    tokens = tokens * mask
    return {
        "input_ids": tokens,
        "attention_mask": mask,
        "labels": tokens.masked_fill(mask == 0, -100),
    }


def _translation(generator, samples, length):
    source, target = _text(generator, samples, length), _text(generator, samples, length - 1)
    return {**source, "labels": target["labels"]}


def _images(generator, samples, _length):
    labels = torch.randint(0, 7, (samples,), generator=generator)
    labels[1:2] = -100
    return {"pixel_values": torch.randn(samples, 3, 32, 32, generator=generator), "labels": labels}


def _gpt2(**options):
    sizes = {"n_embd": 24, "n_layer": 2, "n_head": 3, "n_positions": 32, "vocab_size": VOCABULARY}
    still = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    tokens = {"bos_token_id": 1, "eos_token_id": 2}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**(sizes | still | tokens | options)))


_LAYERS = {
    "hidden_size": 32,
    "intermediate_size": 50,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
_STILL = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def _llama(**options):
    settings = _LAYERS | {"num_key_value_heads": 2, "vocab_size": VOCABULARY} | options
    return hf.LlamaForCausalLM(hf.LlamaConfig(**settings))


def _mixtral():
    settings = {"intermediate_size": 52, "num_key_value_heads": 2, "vocab_size": VOCABULARY}
    return hf.MixtralForCausalLM(hf.MixtralConfig(**_LAYERS | settings, num_local_experts=3))


def _bert():
    return hf.BertForMaskedLM(hf.BertConfig(**_LAYERS, **_STILL, vocab_size=VOCABULARY))


def _t5():
    sizes = {"d_model": 24, "d_kv": 6, "d_ff": 50, "num_layers": 2, "num_heads": 4}
    config = hf.T5Config(**sizes, vocab_size=VOCABULARY, dropout_rate=0.0, decoder_start_token_id=0)
    return hf.T5ForConditionalGeneration(config)


def _vit():
    config = hf.ViTConfig(**_LAYERS, **_STILL, image_size=32, patch_size=8, num_labels=7)
    return hf.ViTForImageClassification(config)


def _resnet():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[12, 20], depths=[1, 2], num_labels=7)
    return hf.ResNetForImageClassification(config)


MODELS = {
    "gpt2": (_gpt2, _text),
    "llama": (_llama, _text),
    "bert": (_bert, _text),
    "t5": (_t5, _translation),
    "vit": (_vit, _images),
    "resnet": (_resnet, _images),
}


# It sorts all of a batch's tokens together, so some of its operators run whole.
_ALL = MODELS | {"mixtral": (_mixtral, _text)}


def build(name, **options):
    torch.manual_seed(0)
    return _ALL[name][0](**options).train()


def batches(name, sizes=((5, 7),) * 3):
    generator = torch.Generator().manual_seed(1)
    return [_ALL[name][1](generator, samples, length) for samples, length in sizes]
