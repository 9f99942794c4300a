import gc
import weakref

import torch

from meshwright.structure import fill, flatten


def test_a_batch_that_was_taken_apart_is_freed_without_the_collector():
    batch = {"rows": [torch.ones(2)]}
    alive = weakref.ref(batch["rows"][0])
    gc.disable()
    try:
        fill(*reversed(flatten(batch)))
        del batch
        assert alive() is None
    finally:
        gc.enable()
