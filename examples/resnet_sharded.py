"""ResNet-50 under sharding stage 3: `meshwright run -n 2 examples/resnet_sharded.py`.

It learns to tell the direction of stripes in small noisy images.
"""

import argparse

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset
from transformers import ResNetConfig, ResNetForImageClassification

import meshwright as mw

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--images", type=int, default=256)
options = parser.parse_args()


def stripes(count: int) -> TensorDataset:
    labels = torch.randint(2, (count,))
    wave = (torch.arange(32) + 32 * torch.rand(count, 1, 1, 1)).sin().expand(-1, 3, 32, -1)
    images = torch.where(labels.bool().view(-1, 1, 1, 1), wave, wave.mT)
    return TensorDataset(images + 0.3 * torch.randn_like(images), labels)


torch.manual_seed(0)  # every rank must make the same data
training = DataLoader(stripes(options.images), batch_size=32, shuffle=True, drop_last=True)
training, held_out = map(mw.shard_dataloader, (training, DataLoader(stripes(65), batch_size=32)))

module = ResNetForImageClassification(ResNetConfig(num_labels=2))  # the default sizes are ResNet-50
optimizer = torch.optim.SGD(module.parameters(), lr=0.003, momentum=0.9, weight_decay=1e-4)
model, optimizer = mw.sharded_data_parallel(module, optimizer, stage=3)

for epoch in range(options.epochs):
    model.train()
    for images, labels in training:
        optimizer.zero_grad()
        losses = cross_entropy(
            model(images.to(mw.device())).logits, labels.to(mw.device()), reduction="sum"
        )
        loss = mw.global_mean(losses, len(labels))
        loss.backward()
        optimizer.step()

    model.eval()
    right = seen = 0
    with torch.no_grad(), model.join():  # the last batch has one image, for one rank
        for images, labels in held_out:
            right += (model(images.to(mw.device())).logits.argmax(1).cpu() == labels).sum().item()
            seen += len(labels)
    accuracy = mw.global_mean(right, seen)
    if mw.rank() == 0:
        print(f"epoch {epoch}: loss {loss:.3f}, held-out accuracy {accuracy:.0%}")

if mw.rank() == 0:
    print(f"\nThe last training step:\n{mw.comm_analyse(model)}")
