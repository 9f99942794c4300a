import pytest
import torch
import torch.nn.functional as F
from torch import nn

import meshwright as mw
from meshwright.graph.cross_entropy import cross_entropy
from tests.support import models, on_ranks
from tests.support.clusters import host
from tests.support.training import Twins, momentum

CLASSES = 1031


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("ignored", [[], [1, 4], range(7)])
def test_values_and_gradients_are_those_of_pytorch(reduction, ignored):
    torch.manual_seed(0)
    scores = 300 * torch.randn(7, CLASSES, dtype=torch.float64)
    scores[:, ::3] = -torch.inf
    labels = (3 * torch.randint(300, (7,)) + 1).index_fill(0, torch.tensor(ignored).long(), 5000)
    found = []
    for function in cross_entropy, F.cross_entropy:
        loss = function(scores.requires_grad_(), labels, ignore_index=5000, reduction=reduction)
        found.append((loss, torch.autograd.grad(loss.sum(), scores)))
    torch.testing.assert_close(*found, equal_nan=True)


@pytest.mark.parametrize(
    "options", [{"label_smoothing": 0.1}, {"weight": torch.ones(CLASSES)}, {"reduce": False}]
)
def test_other_options_are_left_to_pytorch(options):
    assert cross_entropy(torch.ones(2, CLASSES), torch.ones(2).long(), **options) is None


@pytest.mark.parametrize("pins", [{"tp": 3}, {"tp": 3, "micro_batches": 2}], ids=str)
@on_ranks(3)
def test_a_split_vocabulary_matches_and_the_scores_never_travel(pins):
    module, batches = (
        models.build("gpt2", vocab_size=5 * CLASSES),
        models.batches("gpt2", [(5, 7)] * 2),
    )
    plan = mw.plan(module, batches[0], None, momentum(module), host(3), mw.Strategy(**pins))
    twins = Twins(module, plan=plan)
    for batch in batches:
        batch["labels"][:, 1] = torch.tensor([0, 1718, 1719, 3437, 5154])
    model = twins.train(batches)
    assert max(row.bytes for row in mw.comm_analyse(model).rows if row.phase != "gradients") < 5e4
    for wrong in 5 * CLASSES, -1:
        batches[0]["labels"][0, 1] = wrong
        with pytest.raises(mw.BatchError, match="out of bounds"):
            model(batches[0])


@on_ranks(1)
def test_a_step_holds_the_scores_once():
    batch = torch.randn(500, 4), torch.randint(CLASSES, (500,))
    plan = Twins(nn.Linear(4, CLASSES), F.cross_entropy).train([batch]).plan
    assert plan.peak_bytes < 1.1 * 500 * CLASSES * 4


@on_ranks(1)
def test_a_second_derivative_is_right():
    class Penalised(nn.Linear):
        def forward(self, x, y):
            loss = F.cross_entropy(super().forward(x), y)
            return (
                loss + torch.autograd.grad(loss, self.weight, create_graph=True)[0].square().sum()
            )

    Twins(Penalised(4, CLASSES)).train([(torch.randn(5, 4), torch.randint(CLASSES, (5,)))] * 2)
