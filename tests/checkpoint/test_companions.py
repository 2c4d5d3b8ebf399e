"""What travels with a model: schedulers, loss scalers, containers of tensors and views."""

from collections import deque
from functools import partial

import numpy as np
import pytest
import torch
from torch import optim
from torch.optim import lr_scheduler as rates

import parakit as pk
from tests.checkpoint.helpers import assert_same, make_model, raises

save = partial(pk.save, fsync=False)


def decay(step, *, power):
    return 1 / (1 + step) ** power


SCHEDULERS = {
    "lambda": lambda o: rates.LambdaLR(o, [lambda step: 0.9**step, partial(decay, power=2)]),
    "sequential": lambda o: rates.SequentialLR(
        o, [rates.LinearLR(o, 0.1, total_iters=2), rates.MultiStepLR(o, [3]), rates.StepLR(o, 1)], [2, 6]
    ),
    "chained": lambda o: rates.ChainedScheduler([rates.ConstantLR(o), rates.ExponentialLR(o, 0.9)]),
    "plateau": lambda o: rates.ReduceLROnPlateau(o, "max", patience=1),
    "one cycle": lambda o: rates.OneCycleLR(o, 0.1, total_steps=10),
    "cyclic": lambda o: rates.CyclicLR(o, 0.01, 0.1, step_size_up=3),
    "restarts": lambda o: rates.CosineAnnealingWarmRestarts(o, 2, 2),
}


@pytest.mark.parametrize("as_rate", [float, torch.tensor], ids=["float", "tensor"])
@pytest.mark.parametrize("kind", SCHEDULERS)
def test_a_schedule_and_a_loss_scale_continue_bit_for_bit(tmp_path, kind, as_rate):
    def make(seed):
        model = make_model(seed)
        groups = [{"params": model[:2].parameters()}, {"params": model[2:].parameters(), "lr": as_rate(0.03)}]
        optimizer = optim.Adam(groups, lr=as_rate(0.01))
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)
        return {"rates": SCHEDULERS[kind](optimizer), "scaler": scaler, "optim": optimizer, "model": model}

    def run(state, steps):
        for _ in range(steps):
            state["optim"].zero_grad()
            state["scaler"].scale(state["model"](torch.arange(7)).square().mean()).backward()
            state["scaler"].step(state["optim"])
            state["scaler"].update()
            state["rates"].step(*[1.0] * (kind == "plateau"))
        return state

    unbroken = run(make(0), 3)
    save(tmp_path, unbroken)
    run(unbroken, 5)
    for used in (0, 1):
        resumed = run(pk.load(tmp_path, run(make(1), used)), 5)
        for key, value in unbroken.items():
            assert_same(resumed[key].state_dict(), value.state_dict(), key)


def test_sequences_of_tensors_are_saved_as_of_the_call_and_filled_in_place(tmp_path):
    def make(value):
        one = partial(torch.full, (2,), float(value))
        return {"list": [one(), value], "tuple": (one(), [one(), value], value), "deque": deque([one()], 3)}

    state = make(1)
    saving = pk.save_async(tmp_path, state)
    state["list"].pop(0).zero_()
    state["tuple"][0].zero_()
    state["tuple"][1].append(5)
    saving.result()

    state = make(0)
    held = [state["list"], state["list"][0], state["tuple"][0], state["tuple"][1], state["deque"]]
    assert_same(pk.load(tmp_path, state), make(1))
    assert_same(
        held, [[torch.ones(2), 1], *[torch.ones(2)] * 2, [torch.ones(2), 1], deque([torch.ones(2)], 3)]
    )
    with raises("missing: 'list.2'(.|\n)*unexpected: 'tuple.2'"):
        pk.load(tmp_path, {"list": [*state["list"], torch.ones(2)], "tuple": state["tuple"][:2]})


def views_of(flat):
    square = flat[4:].view(4, 4)
    parts = {"head": flat[:4], "square": square, "turned": square.t(), "odd": flat[1::2]}
    return {"flat": flat, **parts, "bits": flat.view(torch.int32)}


def test_views_of_one_storage_keep_their_values_and_stay_views(tmp_path):
    saved = views_of(torch.arange(20.0))
    save(tmp_path, saved)
    flat = torch.zeros(20)
    pk.load(tmp_path, views_of(flat))
    assert_same(flat, saved["flat"])
    whole = pk.load(tmp_path)
    assert_same(whole, saved)


def test_views_cannot_take_saved_values_that_contradict_each_other(tmp_path):
    square = torch.arange(9.0).view(3, 3)
    save(tmp_path, {"encoder": square, "decoder": -square, "left": square[:, :2], "right": -square[:, 2:]})
    weight = torch.zeros(3, 3)
    with raises("shares memory with '..coder'(.|\n)*partly overwritten"):
        pk.load(tmp_path, {"encoder": weight, "decoder": weight.t()})
    with raises("'encoder' shares memory with itself"):
        pk.load(tmp_path, {"encoder": torch.zeros(5).unfold(0, 3, 1)})
    weight = torch.zeros(3, 3, dtype=torch.bfloat16)
    pk.load(tmp_path, {"left": weight[:, :2], "right": weight[:, 2:]}, cast=True)
    assert weight.tolist() == [[0, 1, -2], [3, 4, -5], [6, 7, -8]]


def test_arrays_with_odd_strides(tmp_path):
    rows, records = np.arange(3.0).reshape(1, 3), np.ones(1, "i1,f4")
    state = {"reversed": rows[::-1], "one": rows[0, :1][::-1], "field": records["f1"], "none": rows[:0][::-1]}
    save(tmp_path, state)
    assert_same(pk.load(tmp_path), state)


def test_an_object_is_not_given_what_is_no_state(tmp_path):
    save(tmp_path, {"weight": torch.ones(2), "scaler": 1024.0})
    state = {"weight": torch.zeros(2), "scaler": torch.amp.GradScaler("cpu")}
    with raises("'scaler' was saved as float, but the target is GradScaler"):
        pk.load(tmp_path, state)
    assert not state["weight"].any()


def test_another_kind_of_scheduler_is_a_misfit(tmp_path):
    optimizer = optim.SGD(make_model().parameters())
    old = rates.MultiStepLR(optimizer, [3]).state_dict() | {"verbose": False, "last_epoch": 7}
    save(tmp_path, {"rates": old})
    with raises("another kind of scheduler, with gamma, milestones and without T_max, eta_min"):
        pk.load(tmp_path, {"rates": rates.CosineAnnealingLR(optimizer, 10)})
    extended = rates.MultiStepLR(optimizer, [5])
    extended.added_since = True
    assert pk.load(tmp_path, {"rates": extended})["rates"].last_epoch == 7
