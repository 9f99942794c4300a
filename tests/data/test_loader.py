import multiprocessing
import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Subset,
    TensorDataset,
)

import meshwright as mw
from meshwright.comm import job
from meshwright.graph.capture import without_collection
from meshwright.randomness import RandomState
from meshwright.structure import replace
from tests.support import BOTH, on_ranks
from tests.support.training import Twins, mlp, pairs


def dataset(size=16):
    return TensorDataset(*pairs([size])[0])


def whole(batch):
    return replace(batch, torch.Tensor, lambda tensor: mw.unshard_dtensor(tensor).tolist())


class Noting(Dataset):
    def __init__(self, make):
        self.make, self.read = make, []

    def __len__(self):
        return 16

    def __getitem__(self, index):
        self.read.append(index)
        return self.make(index)


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


@pytest.mark.parametrize("workers", [0, 1])
@on_ranks(3, transports=BOTH)
def test_shuffled_epochs_and_a_short_last_batch_are_those_of_one_process(workers):
    loader, module = DataLoader(dataset(), 5, shuffle=True, num_workers=workers), mlp()
    torch.manual_seed(0)
    expected = [list(loader), list(loader)]
    torch.manual_seed(mw.rank())
    before = RandomState.read()
    twins = Twins(module, F.mse_loss, loader=loader)
    assert RandomState.read() == before
    assert len(twins.loader) == 4
    for epoch in expected:
        for batch, plain in zip(twins.loader, epoch, strict=True):
            assert whole(batch) == whole(plain)
            twins.step(batch, plain)
    twins.train([])


@on_ranks(2)
def test_a_seed_set_after_to_static_decides_the_order_and_ranks_stay_in_step():
    loader = DataLoader(dataset(), 5, shuffle=True)
    _, shared = mw.to_static(mlp(), loader)
    orders = []
    for source in shared, loader:
        torch.manual_seed(7)
        orders.append((whole(list(source)), torch.rand(1).item()))
    assert orders[0] == orders[1]


@on_ranks(3)
def test_a_rank_reads_only_its_own_samples_and_gets_all_strings():
    data = Noting(
        lambda index: {"x": torch.tensor([index]), "name": f"n{index}", "pair": (index, "a")}
    )
    loader = mw.DistLoader(DataLoader(data, 5))
    data.read.clear()
    batches = list(loader)
    assert data.read == [[0, 1, 5, 6, 10, 11, 15], [2, 3, 7, 8, 12, 13], [4, 9, 14]][mw.rank()]
    assert whole(batches) == whole(list(DataLoader(data, 5)))


@on_ranks(3)
def test_ranks_that_are_seeded_alike_augment_their_samples_differently():
    torch.manual_seed(0)
    random.seed(0)
    loader = mw.DistLoader(DataLoader(Noting(lambda _: (torch.rand(()), random.random())), 6))
    values = [value for batch in loader for column in whole(batch) for value in column]
    assert len(set(values)) == 32


@on_ranks(3, transports=BOTH)
def test_a_custom_collate_function_sees_the_global_batch():
    def pad(rows):
        padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        return {"tokens": padded, "noise": torch.rand(len(rows))}

    loader = DataLoader([torch.ones(1 + i * 7 % 5) for i in range(11)], 4, True, collate_fn=pad)
    torch.manual_seed(0)
    expected = whole(list(loader))
    torch.manual_seed(mw.rank())
    shared = mw.DistLoader(loader)
    shared.peek()
    assert whole(list(shared)) == expected


@on_ranks(3)
def test_a_stream_loses_no_batch():
    def shuffled():
        yield from random.sample(pairs([7] * 4), 4)

    for stream in shuffled(), DataLoader(Stream(shuffled()), batch_size=None):
        random.seed(mw.rank())
        _, loader = mw.to_static(mlp(), stream)
        random.random()
        batches = [list(batch) for batch in whole(list(loader))]
        assert sorted(batches) == sorted(map(list, whole(pairs([7] * 4))))
        assert job.current().transport.gather_objects(batches, "test") == [batches] * 3
        assert list(loader) == []


class Rotating:
    """A sampler with a state of its own: each epoch starts one sample later."""

    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter([(index + self.epoch) % 16 for index in range(16)])


@on_ranks(1, 3)
def test_looking_at_the_first_batch_leaves_no_trace():
    def collate(rows, generator=torch.Generator()):  # noqa: B008
        return torch.stack([row[0] for row in rows]) + torch.rand((), generator=generator)

    def twice(use):
        collate.__defaults__[0].manual_seed(0)
        loaders = (
            DataLoader(dataset(), 5, sampler=Rotating(), collate_fn=collate),
            DataLoader(Stream(range(9)), 4),
        )
        used = [use(loader) for loader in loaders]
        loaders[0].sampler.epoch += 3
        loaders[1].dataset.items = range(20, 29)
        return whole([list(loader) for loader in used])

    def peeked(loader):
        shared = mw.DistLoader(loader)
        shared.peek()
        return shared

    assert twice(peeked) == twice(lambda loader: loader)


@on_ranks(3)
def test_numbers_of_mixed_types_collate():
    loader = DataLoader([0.5, 1, 1, 2], 4)
    assert whole(list(mw.DistLoader(loader))) == whole(list(loader))


@on_ranks(2, transports=BOTH)
def test_a_loader_that_is_already_divided_among_the_ranks_is_refused():
    own = list(range(mw.rank(), 16, 2))
    loaders = {
        "DistributedSampler": DataLoader(dataset(), 4, sampler=DistributedSampler(dataset())),
        "a sample": DataLoader(Subset(dataset(), own), 4),
        "size of the data set": DataLoader(dataset(8 + mw.rank()), 4),
        "indices of the sampler": DataLoader(dataset(), 4, sampler=own),
        "first batch": pairs([7] * 4)[mw.rank() :: 2],
    }
    for message, loader in loaders.items():
        with pytest.raises(mw.LoaderError, match=f"(?s){message}.*same loader"):
            mw.to_static(mlp(), loader)


@on_ranks(3, transports=BOTH)
def test_an_error_in_one_sample_reaches_all_ranks():
    batches = iter(mw.DistLoader(DataLoader(Noting(lambda index: 1 / (index - 9)), 5)))
    with pytest.raises((ZeroDivisionError, mw.RankError), match="division by zero"):
        list(batches)
    assert [len(batch) for batch in batches] == [5, 1]
    with pytest.raises(mw.LoaderError, match="differ in shape"):
        list(mw.DistLoader(DataLoader(Noting(lambda index: torch.ones(1 + index % 3)), 3)))


@pytest.mark.parametrize("divide", [mw.DistLoader, mw.shard_dataloader])
def test_a_dropped_loader_stops_its_persistent_workers_without_a_collection(divide):
    others = set(multiprocessing.active_children())
    with without_collection():
        loader = divide(DataLoader(dataset(), 4, num_workers=1, persistent_workers=True))
        assert len(list(loader)) == 4
        (worker,) = set(multiprocessing.active_children()) - others
        del loader
        assert not worker.is_alive()
