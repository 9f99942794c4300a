import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import meshwright as mw
from meshwright.comm import job
from meshwright.runtime import engine
from tests.support import BOTH, models, on_ranks
from tests.support.training import Twins, assert_close, assert_same_state, mlp, momentum, pairs

WAYS = [{"dp": 3, "sharding": 0}, {"sharding": 1}, {"tp": 3}, {"capture": "off"}]
every_way = pytest.mark.parametrize("pins", WAYS, ids=str)


def static(module, loss=None, optimizer=None, loader=None, **pins):
    return mw.to_static(module, loader, loss, optimizer, mw.Strategy(**pins))[0]


@on_ranks(1, 3)
def test_the_mode_follows_from_what_is_given():
    module, ((x, y),) = mlp(), pairs([7])
    outputs = module(x).detach()
    assert static(mlp(), F.mse_loss, momentum(module)).mode == "train"
    assert_close(static(mlp(), F.mse_loss)(x, y), F.mse_loss(outputs, y))
    assert_close(static(mlp())(x), outputs)
    assert_close(static(mlp(), loader=[(x, y)])([x, y]), outputs)


@every_way
@on_ranks(3)
def test_modes_alternate_and_only_training_changes_anything(pins):
    batches = pairs()
    twins = Twins(nn.Sequential(mlp(), nn.BatchNorm1d(3)), F.mse_loss, loader=batches, **pins)
    for x, y in batches:
        twins.step((x, y))
        expected = twins.reference.eval()(x)
        assert_close(twins.model.eval()(x, y), F.mse_loss(expected, y))
        for given in (x,), (x, y), ([x, y],):
            outputs = twins.model.predict()(*given)
            assert type(outputs) is torch.Tensor
            assert_close(outputs, expected)
        assert_close(twins.module(x), expected)
        twins.reference.train()
        assert twins.model.train() is twins.model
    assert_same_state(twins.module, twins.reference)


@on_ranks(3)
def test_evaluating_before_any_training_does_not_spoil_the_plan():
    twins = Twins(mlp(), F.mse_loss, sharding=1)
    twins.model.eval()(pairs()[0])
    twins.model.train()
    assert twins.train(pairs()).step_counts == {"captured": 4, "eager": 0}
    assert isinstance(twins.module[0].weight, mw.DistTensor)


@every_way
@on_ranks(3)
def test_gradients_add_up_until_an_update(pins):
    module = mlp()
    module.unused = nn.Parameter(torch.ones(3))
    twins, (first, second, last) = Twins(module, F.mse_loss, **pins), pairs()
    for x, y in first, second:
        _, outputs = twins.model.step(x, y, update=False, outputs=True)
        assert_close(outputs, twins.reference(x))
        F.mse_loss(twins.reference(x), y).backward()
    assert module.unused.grad is None
    assert_close(module[0].weight.grad, twins.reference[0].weight.grad)
    twins.train([last])
    twins.optimizer.step()  # out of habit
    assert_same_state(module, twins.reference)


@every_way
@on_ranks(3)
def test_a_mean_over_tokens_is_not_a_mean_of_means(pins):
    class Scaled(nn.Linear):
        def forward(self, losses, mask):
            return (super().forward(losses[..., None])[..., 0] * mask).sum() / mask.sum()

    module = Scaled(1, 1, bias=False)
    nn.init.ones_(module.weight)
    losses, mask = torch.tensor([[4.0, 9, 9], [0, 0, 0]]), torch.tensor([[1, 0, 0], [1, 1, 1]])
    assert static(module, None, momentum(module), **pins)(losses, mask) == 1


@every_way
@on_ranks(3, transports=BOTH)
def test_a_rank_may_hold_only_ignored_labels(pins):
    labels = torch.tensor([-100, -100, -100, 1, -100, 2, 0])
    Twins(mlp(), F.cross_entropy, **pins).train([(x, labels) for x, _ in pairs()])


@pytest.mark.parametrize("capture", ["required", "off"])
@on_ranks(3, transports=BOTH)
def test_batch_norm_uses_the_statistics_of_the_whole_batch(capture):
    for values in [0.0, 4, 4, 4], [1.0, 5]:  # the second leaves a rank nothing
        x = torch.tensor(values)[:, None]
        module = nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1, momentum=1.0))
        module[0].load_state_dict({"weight": torch.ones(1, 1), "bias": torch.zeros(1)})
        module[0].bias.requires_grad_(False)  # its gradient would be rounding noise
        Twins(module, F.mse_loss, dp=3, capture=capture).train([(x, x.flip(0))])
        assert module[1].running_mean == 3


@pytest.mark.parametrize("pins", [{"sharding": 0}, {"sharding": 1}, {"tp": 2}], ids=str)
@on_ranks(2, transports=BOTH)
def test_clipping_counts_each_gradient_once(pins):
    module = nn.Linear(2, 1, bias=False)
    nn.init.zeros_(module.weight)
    module.tied = module.weight
    optimizer = torch.optim.SGD(module.parameters(), lr=1)
    model = static(module, lambda outputs, _: outputs.sum(), optimizer, clip_grad_norm=1.0, **pins)
    model(torch.tensor([[3.0, 0], [0, 4]]))
    assert model.grad_norm == 5
    assert_close(module.weight, torch.tensor([[-0.6, -0.8]]))


@on_ranks(3)
def test_a_schedule_and_a_later_weight_decay_take_effect_without_a_new_capture():
    twins = Twins(mlp(), F.mse_loss, lambda m: torch.optim.AdamW(m.parameters(), 0.1), sharding=1)
    optimizers = twins.optimizer, twins.reference_optimizer
    schedules = [torch.optim.lr_scheduler.LambdaLR(o, lambda step: step != 5) for o in optimizers]
    programs = set()
    for step, batch in enumerate(pairs([7] * 9)):
        before = mw.unshard_dtensor(twins.module[0].weight).detach().clone()
        programs.add(id(twins.train([batch]).dist_main_program()))
        assert torch.equal(before, mw.unshard_dtensor(twins.module[0].weight)) == (step == 5)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            schedule.step()
            optimizer.param_groups[0]["weight_decay"] = 0.5 * (step > 5)
    assert len(programs) == 1


@on_ranks(3, transports=BOTH)
def test_rank_zero_s_weights_win_and_parameters_keep_their_identity():
    module, reference = mlp(), mlp()
    kept = module(pairs()[0][0])  # an earlier forward still refers to the parameters
    with torch.no_grad():
        module[0].weight += mw.rank()
    before = dict(module.named_parameters())
    Twins(module, F.mse_loss, reference=reference, sharding=3).train(pairs())
    for name, parameter in module.named_parameters():
        assert parameter is before[name]
        assert isinstance(parameter, nn.Parameter)
        assert parameter.shape == reference.get_parameter(name).shape
    assert module[0].weight.to_local().shape == [(3, 5), (2, 5), (2, 5)][mw.rank()]
    assert kept.requires_grad


@every_way
@on_ranks(3)
def test_state_goes_out_and_in_without_communication(pins):
    twins = Twins(mlp(), F.mse_loss, lambda m: torch.optim.SGD(m.parameters(), 0.1), **pins)
    model, transport = twins.train(pairs()), job.current().transport
    for state in copy.deepcopy(model.state_dict()), mlp().state_dict():
        twins.reference.load_state_dict({k: mw.unshard_dtensor(v) for k, v in state.items()})
        received = transport.received_bytes
        model.load_state_dict(state)
        assert model.state_dict().keys() == state.keys()
        assert transport.received_bytes == received
        twins.train(pairs())


@on_ranks(3)
def test_a_second_to_static_and_the_first_both_stay_right():
    twins = Twins(mlp(), F.mse_loss, sharding=1)
    twins.train(pairs())
    x, y = pairs()[0]
    assert_close(static(twins.module, F.mse_loss, tp=3)(x, y), F.mse_loss(twins.reference(x), y))
    twins.model.train()
    twins.train(pairs())


@on_ranks(2)
def test_both_programs_print_as_python():
    model = static(module := mlp(), F.mse_loss, momentum(module), pairs(), dp=2, sharding=0)
    serial, own = model.serial_main_program(), model.dist_main_program()
    compile(str(serial), "serial", "exec")
    compile(repr(own), "own", "exec")
    assert "aten_addmm" in serial
    assert "all_reduce" not in serial
    assert "all_reduce_dp" in own
    assert "[7/dp, 5]" in own
    assert "backward" not in model.dist_main_program("eval")
    assert "mse_loss" not in model.serial_main_program("predict")
    assert (model.mode, module.training) == ("train", True)
    assert "dp=2, tp=1" in str(model.plan)


@on_ranks(3)
def test_a_language_model_predicts_and_generates_with_split_weights():
    batch = models.batches("llama")[0]
    twins = Twins(models.build("llama"), tp=3)
    outputs = twins.train([batch]).predict()(batch)
    expected = twins.reference.eval()(**batch)
    assert type(outputs) is type(expected)
    assert_close(outputs.logits, expected.logits)
    assert_close(outputs.past_key_values.layers[1].keys, expected.past_key_values.layers[1].keys)
    prompt = {"input_ids": batch["input_ids"][:, :3], "max_new_tokens": 4, "pad_token_id": 0}
    assert twins.module.generate(**prompt).tolist() == twins.reference.generate(**prompt).tolist()


@on_ranks(3)
def test_batch_dims_says_where_the_samples_lie():
    x, y = (torch.stack(parts) for parts in zip(*pairs([7] * 4), strict=True))
    model, _ = mw.to_static(mlp(), None, F.mse_loss, strategy=mw.Strategy(dp=3), batch_dims=(1, 1))
    assert_close(model(x, y), F.mse_loss(mlp()(x), y))
    assert "[4, 7/dp, 5]" in model.dist_main_program()


@every_way
@on_ranks(3)
def test_dropout_differs_between_shards_and_steps_and_a_seed_repeats_it(pins):
    module = nn.Sequential(nn.Linear(64, 64, bias=False), nn.Dropout(0.5))
    model = static(module, F.mse_loss, torch.optim.SGD(module.parameters(), lr=0), **pins)

    def mask():
        return model.step(torch.ones(6, 64), outputs=True)[1] != 0

    torch.manual_seed(mw.rank())
    first, second = mask(), mask()
    torch.manual_seed(mw.rank())
    assert torch.equal(mask(), first)
    assert len(torch.cat([first, second]).unique(dim=0)) == 12
    assert len(first[:, :42].reshape(6, 2, 21).transpose(0, 1).flatten(1).unique(dim=0)) == 2
    assert torch.equal(first, job.current().transport.broadcast(first, "test"))


@on_ranks(2)
def test_a_shape_is_captured_once_it_is_common():
    with mock.patch.object(engine, "_steps_worth_a_capture", return_value=5):
        model = Twins(mlp(), F.mse_loss).train(pairs([7] + [4] * 9 + [7]))
    assert model.step_counts == {"captured": 6, "eager": 5}


@pytest.mark.parametrize(("length", "eager"), [(12, 10), (100, 5)])
@on_ranks(2)
def test_a_shape_that_a_long_epoch_will_bring_often_is_captured_sooner(length, eager):
    batches = pairs(([7] + [4, 5] * 50)[:length])
    with mock.patch.object(engine, "_steps_worth_a_capture", return_value=6):
        model = Twins(mlp(), F.mse_loss, loader=batches).train(batches[:11])
    assert model.step_counts["eager"] == eager


@on_ranks(2)
def test_predict_keeps_an_input_that_is_not_like_the_label():
    class Scalable(nn.Linear):
        def forward(self, x, scale=1):
            return super().forward(x) * scale

    module, (x, y) = Scalable(5, 3), pairs()[0]
    model = static(module, F.mse_loss, loader=[(x, y)]).predict()
    assert_close(model(x, y), module(x))
    assert_close(model(x, torch.tensor(2.0)), module(x, 2))


@on_ranks(3)
def test_plain_copies_can_follow_distributed_parameters():
    averaged, copied, loaded = mlp(), mlp(), mlp()
    twins = Twins(mlp(), F.mse_loss, sharding=3)
    loaded.load_state_dict(twins.train(pairs()).state_dict())
    for one, other, source in zip(
        averaged.parameters(), copied.parameters(), twins.module.parameters(), strict=True
    ):
        one.data = 0 * one.data + source.data
        other.data.copy_(source)
    for follower in averaged, copied, loaded:
        assert all(type(parameter) is nn.Parameter for parameter in follower.parameters())
        assert_same_state(follower, twins.reference)


@on_ranks(3)
def test_weights_can_be_swapped_out_and_back_through_data():
    twins, (x, y) = Twins(mlp(), F.mse_loss, sharding=1), pairs()[0]
    twins.train(pairs())
    kept = [parameter.data for parameter in twins.module.parameters()]
    for parameter, other in zip(twins.module.parameters(), mlp().parameters(), strict=True):
        parameter.data = other.data
    assert_close(twins.model.eval()(x, y), F.mse_loss(mlp()(x), y))
    for parameter, data in zip(twins.module.parameters(), kept, strict=True):
        parameter.data = data
    twins.model.train()
    twins.train(pairs())
