import itertools

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

import meshwright as mw
from tests.checkpoint.support import assert_equal, refused, whole
from tests.support import on_ranks


class Noisy(Dataset):
    def __len__(self):
        return 23

    def __getitem__(self, index):
        return torch.tensor([index, torch.rand(())])


class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.randperm(23).view(-1, 1))


LOADERS = {
    "shuffled": lambda: DataLoader(Noisy(), 6, shuffle=True),
    "workers": lambda: DataLoader(Noisy(), 6, shuffle=True, num_workers=2),
    "lasting workers": lambda: DataLoader(
        Noisy(), 6, shuffle=True, num_workers=2, persistent_workers=True
    ),
    "own generator": lambda: DataLoader(
        Noisy(), 6, shuffle=True, generator=torch.Generator().manual_seed(3)
    ),
    "own collate": lambda: DataLoader(Noisy(), 6, shuffle=True, collate_fn=torch.stack),
    "stream": lambda: DataLoader(Stream(), 6),
    "list": lambda: list(torch.arange(23).view(-1, 1).split(6)),
}


def opened(name, wrap, seed):
    torch.manual_seed(seed)
    loader = getattr(mw, wrap)(LOADERS[name]())
    return {"loader": loader}, itertools.chain.from_iterable(itertools.repeat(loader))


def take(batches, count):
    return [whole(batch) for batch in itertools.islice(batches, count)]


@pytest.mark.parametrize("wrap", ["DistLoader", "shard_dataloader"])
@pytest.mark.parametrize("name", LOADERS)
@on_ranks(2)
def test_a_loader_goes_on_with_exactly_the_remaining_batches(name, wrap, tmp_path):
    for stop in (5,) if "workers" in name else (0, 4, 5):
        state, batches = opened(name, wrap, seed=0)
        take(batches, stop)
        mw.save(tmp_path, state)
        expected = take(batches, 9 - stop)
        state, batches = opened(name, wrap, seed=1)
        mw.load(tmp_path, state)
        assert_equal(take(batches, 9 - stop), expected)


def samples(wrap, path, saves):
    state, batches = opened("workers", wrap, seed=not saves)
    found = take(batches, 6 * saves)
    mw.save(path, state) if saves else mw.load(path, state)
    found += take(batches, 6)
    return [(b if wrap == "DistLoader" else mw.gather(b))[:, 0].tolist() for b in found]


@pytest.mark.parametrize("wrap", ["DistLoader", "shard_dataloader"])
def test_the_order_goes_on_with_another_number_of_ranks_and_each_epoch_has_its_own(
    ranks, wrap, tmp_path
):
    expected = ranks(2).run(samples, wrap, tmp_path, True)[0]
    assert ranks(3).run(samples, wrap, tmp_path, False)[0] == expected[6:]
    epochs = {tuple(itertools.chain(*expected[start : start + 4])) for start in (0, 4, 8)}
    assert [sorted(epoch) for epoch in epochs] == [list(range(23))] * 3


def test_a_loader_that_changed_within_an_epoch_is_refused(tmp_path):
    state, batches = opened("list", "DistLoader", 0)
    take(batches, 2)
    mw.save(tmp_path, state)
    with refused("does not give its batch 2 of epoch 1"):
        mw.load(tmp_path, {"loader": mw.DistLoader(LOADERS["list"]()[::-1])})
    with refused("saved within an epoch"):
        mw.load(tmp_path, opened("shuffled", "DistLoader", 0)[0])
