"""Fine-tune a language model on some text: `meshwright run -n 2 examples/finetune.py`."""

import argparse
import itertools
import signal
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from rich.console import Console
from rich.progress import Progress
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import meshwright as mw

LENGTH, BATCH_SIZE, HELD_OUT = 128, 4, 12

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
parser.add_argument("--text", type=Path, help="a UTF-8 file; by default, Python's own manual")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--checkpoint", type=Path, help="a folder to save into, and to resume from")
parser.add_argument("--save-every", type=int, default=10, help="steps between checkpoints")
options = parser.parse_args()
for name, count in ("--steps", options.steps), ("--save-every", options.save_every):
    if count < 1:
        parser.error(f"{name} must be at least 1, but is {count}")
try:
    text = options.text.read_text("utf-8-sig") if options.text else "\n".join(topics.values())
except (OSError, UnicodeError) as error:
    parser.error(f"cannot read {options.text} as UTF-8 text: {error}")

console = Console(quiet=mw.rank() != 0, markup=False, highlight=False, soft_wrap=True)
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
torch.manual_seed(0)

tokenizer = AutoTokenizer.from_pretrained(options.model)
tokens = torch.tensor(tokenizer(text)["input_ids"])
passages = [{"input_ids": row, "labels": row} for row in tokens.split(LENGTH) if len(row) == LENGTH]
if len(passages) < 2:
    parser.error(f"the text has {len(tokens)} tokens, and at least {2 * LENGTH} are needed")
held_out = min(HELD_OUT, max(len(passages) // 5, 1))
loader = DataLoader(passages[:-held_out], batch_size=BATCH_SIZE, shuffle=True)

module = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).train()
optimizer = torch.optim.AdamW(module.parameters(), lr=1e-4)
schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, options.steps)

strategy = mw.Strategy(clip_grad_norm=1.0)
model, loader = mw.to_static(module, loader, optimizer=optimizer, strategy=strategy)
console.print(f"{model.plan}\n")


def held_out_loss() -> float:
    model.eval()
    batches = DataLoader(passages[-held_out:], batch_size=BATCH_SIZE)
    return sum(model(batch).item() * len(batch["labels"]) for batch in batches) / held_out


state = {"model": model, "optimizer": optimizer, "schedule": schedule, "loader": loader}
if options.checkpoint and mw.has_checkpoint(options.checkpoint):
    saved = mw.load(options.checkpoint, state)
    done, before = saved["step"], saved["before"]
    console.print(f"Resumed from {options.checkpoint} after step {done}")
else:
    done, before = 0, held_out_loss()

model.train()
epochs = itertools.chain.from_iterable(itertools.repeat(loader))
with Progress(console=console, transient=True) as progress, mw.catch_signals() as caught:
    for step in progress.track(range(done + 1, options.steps + 1), description="Training"):
        loss = model(next(epochs))
        schedule.step()
        is_last = step == options.steps
        if step % 10 == 0 or is_last:
            console.print(f"step {step}/{options.steps}: loss {loss:.3f}")
        request = caught()  # SIGUSR1 asks for a checkpoint, and SIGTERM for one and then a stop
        is_urgent = is_last or request is not None
        if options.checkpoint and (step % options.save_every == 0 or is_urgent):
            mw.save(options.checkpoint, state | {"step": step, "before": before}, wait=is_urgent)
        if request == signal.SIGTERM:
            console.print(f"Stopped after step {step}")
            sys.exit(128 + request)
console.print(f"\nHeld-out loss: {before:.3f} before, {held_out_loss():.3f} after")

if options.checkpoint:
    exported = options.checkpoint / "export"
    mw.export(exported, model)
    if mw.rank() == 0:
        tokenizer.save_pretrained(exported)
    console.print(f"Exported to {exported}, for from_pretrained")

# The module's parameters are distributed, so all ranks generate together.
prompt = passages[-1]["input_ids"][None, :12]
sample = module.generate(
    prompt,
    attention_mask=torch.ones_like(prompt),
    max_new_tokens=48,
    do_sample=True,
    top_k=40,
    pad_token_id=tokenizer.eos_token_id,
)
console.print(f"\nSample:\n{tokenizer.decode(sample[0].tolist())}")
