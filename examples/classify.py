"""Classify reviews with BERT and dynamic padding: `meshwright run -n 2 examples/classify.py`."""

import argparse
import itertools
import random

import torch
import transformers
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

import meshwright as mw

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="google-bert/bert-base-uncased", help="a name or a folder")
parser.add_argument("--epochs", type=int, default=2)
options = parser.parse_args()
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
torch.manual_seed(0)

OPENINGS = ["", "Frankly, ", "After a second look, I must say that "]
THINGS = ["the soup", "this film", "our room by the sea", "the new keyboard"]
VERDICTS = {"awful": 0, "dull": 0, "a waste of money": 0, "superb": 1, "lovely": 1, "a joy": 1}

tokenizer = AutoTokenizer.from_pretrained(options.model)
reviews = [
    {**tokenizer(f"{opening}{thing} was {verdict}."), "label": VERDICTS[verdict]}
    for opening, thing, verdict in itertools.product(OPENINGS, THINGS, VERDICTS)
]
random.Random(0).shuffle(reviews)
held_out, training = reviews[:16], reviews[16:]
collate = DataCollatorWithPadding(tokenizer, pad_to_multiple_of=8)  # few shapes, so few captures
loader = DataLoader(training, batch_size=8, shuffle=True, collate_fn=collate)

module = AutoModelForSequenceClassification.from_pretrained(options.model, num_labels=2)
optimizer = torch.optim.AdamW(module.parameters(), lr=5e-5)
model, loader = mw.to_static(module.train(), loader, optimizer=optimizer)

for epoch in range(1, options.epochs + 1):
    model.train()
    losses = [model(batch).item() for batch in loader]
    model.predict()  # every rank gets the whole outputs, so a metric needs no collective
    right = sum(
        (model(batch).logits.argmax(-1) == batch["labels"]).sum().item()
        for batch in DataLoader(held_out, batch_size=8, collate_fn=collate)
    )
    if mw.rank() == 0:
        mean = sum(losses) / len(losses)
        print(f"epoch {epoch}: loss {mean:.4f}, held-out accuracy {right / len(held_out):.0%}")
