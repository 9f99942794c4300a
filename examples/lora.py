"""Teach a chat model a manner of speech with LoRA: `meshwright run -n 2 examples/lora.py`."""

import argparse

import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

import meshwright as mw

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--export", help="a folder for the base model and its adapter")
options = parser.parse_args()
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
torch.manual_seed(0)

tokenizer = AutoTokenizer.from_pretrained(options.model)


def question(thing: str) -> list[int]:
    chat = [{"role": "user", "content": f"Where is the {thing}?"}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


def sample(thing: str) -> dict[str, list[int]]:
    """Only the answer counts in the loss."""
    prompt = question(thing)
    answer = tokenizer(f"Aye, the {thing} is below deck.{tokenizer.eos_token}")["input_ids"]
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


things = ["map", "rope", "cook", "anchor", "spare sail", "cat", "drinking water", "lamp"]
collate = DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=16)
loader = DataLoader([sample(thing) for thing in things], 4, shuffle=True, collate_fn=collate)

base = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
adapter = LoraConfig(r=8, lora_alpha=32, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
module = get_peft_model(base, adapter).train()
optimizer = torch.optim.AdamW([p for p in module.parameters() if p.requires_grad], lr=2e-3)
model, loader = mw.to_static(module, loader, optimizer=optimizer)

for epoch in range(1, options.epochs + 1):
    losses = [model(batch).item() for batch in loader]
    if mw.rank() == 0:
        print(f"epoch {epoch}: loss {sum(losses) / len(losses):.4f}")
if options.export:
    mw.export(options.export, model)

# The parameters may be distributed, so all ranks generate and decode together.
prompt = torch.tensor([question("compass")])
tokens = module.eval().generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=12)
answer = tokenizer.decode(tokens[0, prompt.shape[1] :].tolist(), skip_special_tokens=True)
if mw.rank() == 0:
    print(f"Where is the compass? {answer}")
