"""What we rely on in PyTorch's private names."""

import re
from pathlib import Path

import pytest
import torch
import torch.utils.checkpoint

from meshwright import internals
from tests.support import on_ranks

aten = torch.ops.aten


class Hollow(torch.Tensor):
    __torch_function__ = internals.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return torch.zeros(1)


def hollow(shape=(2, 3), strides=(1, 2)):
    return internals.hollow_factory(Hollow, shape, strides, torch.float32, torch.device("cpu"), 4)()


def test_no_other_module_imports_a_private_part_of_pytorch():
    for path in Path(internals.__file__).parent.rglob("*.py"):
        if path.name != "internals.py":
            assert not re.search(r"\btorch(\.\w+)*\._[a-zA-Z]", path.read_text()), path


def test_schemas():
    described = [
        (p.name, p.default, p.keyword_only, p.written)
        for p in internals.parameters(aten.add_.Tensor)
    ]
    assert described == [
        ("self", None, False, True),
        ("other", None, False, False),
        ("alpha", 1, True, False),
    ]
    assert internals.return_types(aten.max.dim) == ("Tensor", "Tensor")
    assert internals.direct(aten.neg.default)(torch.ones(())) == -1


def test_decompositions():
    assert internals.is_composite(aten.square.default)
    assert not internals.is_composite(aten.silu_backward.default)
    assert internals.run_composite(aten.square.default, torch.tensor(3)) == 9
    assert internals.core_decompositions()[aten.trace.default](torch.eye(3)) == 3


def test_a_hollow_tensor_has_sizes_that_can_change():
    tensor = hollow()
    assert (tensor.shape, tensor.stride(), tensor.storage_offset()) == ((2, 3), (1, 2), 4)
    internals.copy_sizes(tensor, hollow((3, 1, 2), (2, 1, 1)))
    assert (tensor.shape, tensor.stride()) == ((3, 1, 2), (2, 1, 1))


def test_versions_and_global_hooks():
    assert internals.version(torch.ones(2).add_(1)) == 1
    with torch.nn.modules.module.register_module_forward_hook(print):
        assert any(print in hooks.values() for hooks in internals.global_module_hooks())


def test_a_parameter_becomes_another_tensor_and_keeps_its_hooks():
    parameter, calls = torch.nn.Parameter(torch.ones(2)), []
    parameter.note = "kept"
    parameter.register_hook(lambda _: calls.append("early"))
    parameter.register_post_accumulate_grad_hook(lambda _: calls.append("late"))
    earlier = parameter.square()
    internals.become(parameter, torch.zeros(3, requires_grad=True))
    parameter.sum().backward()
    assert (parameter.shape, parameter.note, earlier.shape) == ((3,), "kept", (2,))
    assert calls == ["early", "late"]
    assert len(internals.gradient_hooks(parameter)) == 2


def test_a_fake_tensor_is_made_from_a_meta_one():
    mode, meta = internals.quiet_fake_mode(), torch.empty(3, 4, device="meta")[1:].t()
    fake = internals.new_fake(mode, meta, torch.device("cpu"))
    assert (fake.device.type, fake.stride(), fake.storage_offset()) == ("cpu", (1, 4), 4)
    with mode:
        assert (fake + 1).shape == (4, 2)


def test_fake_tensors_say_when_they_need_values():
    with internals.quiet_fake_mode():
        fake = torch.ones(2)
        with internals.outside_modes():
            assert type(torch.ones(2)) is torch.Tensor
        assert isinstance(fake, internals.FakeTensor)
        for needy in fake.nonzero, fake.sum().item:
            with pytest.raises(internals.NEEDS_VALUES):
                needy()


def test_a_backward_node_has_the_number_of_its_forward():
    positions = []

    class Noting(internals.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            positions.append((operator, *internals.autograd_position()))
            return operator(*args, **kwargs or {})

    with Noting():
        torch.ones((), requires_grad=True).sin().backward()
    forward, backward = (
        next(p[1:] for p in positions if p[0] is op) for op in (aten.sin.default, aten.cos.default)
    )
    assert (forward, backward) == ((False, forward[1]), (True, forward[1]))


def test_modes_and_forward_differentiation_are_noticed():
    assert not internals.is_observed()
    for context in (
        internals.quiet_fake_mode(),
        torch.device("cpu"),
        torch.autograd.forward_ad.dual_level(),
    ):
        with context:
            assert internals.is_observed()


def test_without_autograd():
    leaf = torch.ones(2, requires_grad=True)
    with internals.without_autograd():
        assert not (leaf * 2).requires_grad


def test_a_callback_waits_for_the_outermost_backward_pass():
    events, leaf = [], torch.ones((), requires_grad=True)

    def inner(tensor):
        result = tensor.sin()
        if result.requires_grad:
            result.register_hook(lambda _: internals.after_backward(lambda: events.append("end")))
        return result

    leaf.register_hook(lambda _: events.append(internals.backward_number() is not None))
    torch.utils.checkpoint.checkpoint(inner, leaf * 2, use_reentrant=True).backward()
    assert events == [True, "end"]
    assert internals.backward_number() is None


def test_hooks_can_be_found_and_taken():
    leaf = torch.ones((), requires_grad=True)
    leaf.register_hook(torch.neg)
    assert internals.take_gradient_hooks(leaf) == [torch.neg]
    assert not internals.gradient_hooks(leaf)
    leaf.register_post_accumulate_grad_hook(print)
    assert internals.has_accumulation_hooks(leaf)
    assert not internals.has_saving_hooks()
    with torch.autograd.graph.save_on_cpu():
        assert internals.has_saving_hooks()


def test_a_subclass_can_be_bypassed():
    class Loud(torch.Tensor):
        __torch_function__ = classmethod(lambda *_: "seen")

    tensor = torch.ones(()).as_subclass(Loud)
    assert tensor.neg() == "seen"
    with internals.without_subclass_functions():
        assert tensor.neg() == -1


@on_ranks(2)
def test_collectives_of_torch_distributed_are_counted_by_group():
    name = torch.distributed.group.WORLD.group_name
    before = internals.collective_counts()[name]
    torch.distributed.all_reduce(torch.ones(1))
    assert internals.collective_counts()[name] == before + 1


def test_a_profiler_misses_only_what_is_unprofiled():
    with torch.profiler.profile() as profiler:
        with internals.unprofiled():
            torch.ones(2).sin()
        torch.ones(2).cos()
    assert {"aten::sin", "aten::cos"} & {event.name for event in profiler.events()} == {"aten::cos"}


def test_a_compiled_module_holds_the_plain_one():
    layer = torch.nn.Linear(1, 1)
    children = dict(torch.compile(layer, backend="eager").named_children())
    assert children == {internals.COMPILED_CHILD: layer}


def test_attention_can_reset_its_parameters():
    layer = torch.nn.MultiheadAttention(2, 1)
    layer.in_proj_bias.data.fill_(1)
    internals.parameter_resetter(layer)()
    assert not layer.in_proj_bias.any()
    assert internals.parameter_resetter(torch.nn.Tanh()) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_fake_grouped_product_takes_what_the_real_one_does(dtype):
    def product():
        width = 16 // dtype.itemsize
        left, right = torch.ones(5, width, dtype=dtype), torch.ones(2, 8, width, dtype=dtype)
        result = internals.GROUPED_PRODUCT(left, right.mT, torch.full([2], 5, dtype=torch.int32))
        return result.shape, result.stride(), result.dtype

    with internals.quiet_fake_mode():
        fake = product()
    assert fake == product()
