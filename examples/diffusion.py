"""Train a diffusion U-Net with an EMA copy: `meshwright run -n 2 examples/diffusion.py`."""

import argparse

import torch
from diffusers import DDPMScheduler, UNet2DModel
from diffusers.training_utils import EMAModel
from torch.nn.functional import mse_loss

import meshwright as mw

SIZE, BATCH_SIZE = 16, 8

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=100)
options = parser.parse_args()
torch.manual_seed(0)  # every rank draws the whole batch, so all must draw the same

noise_schedule = DDPMScheduler()


def noisy_discs() -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The U-Net's two arguments, and then the label: the noise that it is to find."""
    grid = torch.cartesian_prod(*[torch.linspace(0, 1, SIZE)] * 2)
    distances = torch.cdist(torch.rand(BATCH_SIZE, 2), grid).view(-1, 1, SIZE, SIZE)
    images = torch.where(distances < 0.3, 1.0, -1.0)
    noise, times = torch.randn_like(images), torch.randint(len(noise_schedule), [BATCH_SIZE])
    return noise_schedule.add_noise(images, noise, times), times, noise


module = UNet2DModel(
    sample_size=SIZE,
    in_channels=1,
    out_channels=1,
    block_out_channels=(16, 32),
    down_block_types=("DownBlock2D", "AttnDownBlock2D"),
    up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    layers_per_block=1,
    norm_num_groups=4,
)
optimizer = torch.optim.AdamW(module.parameters(), lr=2e-3)
model, _ = mw.to_static(
    module, [noisy_discs()], lambda output, noise: mse_loss(output.sample, noise), optimizer
)
# Made after to_static, the copy is split as the parameters are, and its update moves no data.
average = EMAModel(module.parameters(), decay=0.99, foreach=True)

for step in range(1, options.steps + 1):
    loss = model(noisy_discs())
    average.step(module.parameters())
    if mw.rank() == 0 and (step % 20 == 0 or step == options.steps):
        print(f"step {step}: loss {loss:.4f}")

average.copy_to(module.parameters())
loss = model.eval()(noisy_discs())
if mw.rank() == 0:
    print(f"the averaged weights on new images: loss {loss:.4f}")
