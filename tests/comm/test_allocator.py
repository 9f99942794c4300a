import itertools
import resource

import torch

import meshwright as mw
from tests.support import on_ranks
from tests.support.training import mlp, pairs


@on_ranks(2)
def test_a_steady_step_takes_no_page_faults():
    module, (batch,) = mlp(256, 4096, 256), pairs([2304 * 2], 256, 256)
    optimizer = torch.optim.AdamW(module.parameters())
    model, _ = mw.to_static(module, [batch], torch.nn.MSELoss(), optimizer, mw.Strategy(dp=2))
    faults = []
    for _ in range(9):
        model(batch)
        faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
    # One activation alone has 9,216 pages, and is past glibc's largest threshold for unmapping.
    assert min(after - before for before, after in itertools.pairwise(faults)) == 0
