import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fedledger.common.errors import BadInput
from fedledger.privacy.clipping import clipped_sum


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 8, stride=2, padding=2), nn.Tanh(), nn.MaxPool2d(2, stride=1)),
        *(nn.Conv2d(16, 32, 4, stride=2), nn.Tanh(), nn.MaxPool2d(2, stride=1)),
        *(nn.Flatten(), nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, 10)),
    )


MODELS = {
    "linear": lambda: nn.Sequential(nn.Flatten(), nn.Linear(784, 10, bias=False)),
    "mlp": lambda: nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10)),
    "cnn": cnn,
    "channels-last": lambda: cnn().to(memory_format=torch.channels_last),
    "rows, in place": lambda: nn.Sequential(nn.Linear(28, 4), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(112, 10)),
}


class Custom(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.a, self.b, self.run = nn.Linear(4, 4), nn.Linear(4, 4), forward

    def forward(self, x):
        return self.run(self, x)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def records(n, shape=(1, 28, 28), classes=10):
    return torch.randn(n, *shape), torch.randint(classes, (n,))


def assert_is_the_loop(model, x, y, clip):
    """Compare with one backward pass for each record."""
    other = copy.deepcopy(model)
    expected = [torch.zeros_like(weight) for weight in other.parameters()]
    for features, label in zip(x, y, strict=True):
        other.zero_grad()
        nn.functional.cross_entropy(other(features[None]), label[None]).backward()
        parts = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in other.parameters()]
        norm = math.hypot(*(part.double().norm() for part in parts))
        if 0 < norm < math.inf:
            for total, part in zip(expected, parts, strict=True):
                total += part * min(1, clip / norm)
    torch.testing.assert_close(clipped_sum(model, x, y, clip), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("n", "clip"), [(0, 1), (1, 0.1), (50, 1), (50, 4), (7, 1e4)])
def test_the_sum_equals_a_loop_over_records(name, n, clip):
    assert_is_the_loop(MODELS[name](), *records(n), clip)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@given(
    channels=pairs(1, 3),
    groups=st.integers(1, 3),
    options=st.fixed_dictionaries(
        {
            "kernel_size": pairs(1, 4),
            "stride": pairs(1, 3),
            "dilation": pairs(1, 2),
            "padding": pairs(0, 2) | st.sampled_from(["same", "valid"]),
            "padding_mode": st.sampled_from(["zeros", "reflect", "replicate", "circular"]),
            "bias": st.booleans(),
        }
    ),
    layout=st.sampled_from([torch.contiguous_format, torch.channels_last]),
)
def test_every_kind_of_convolution(channels, groups, options, layout):
    stride = {"stride": 1} if options["padding"] == "same" else {}
    layer = nn.Conv2d(channels[0] * groups, channels[1] * groups, groups=groups, **options | stride)
    x, y = records(5, (layer.in_channels, 8, 9), 3)
    model = nn.Sequential(layer, nn.Tanh(), nn.Flatten(), nn.Linear(layer(x)[0].numel(), 3))
    assert_is_the_loop(model.to(memory_format=layout), x, y, 0.5)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_record_that_is_not_finite_counts_as_zero(name, bad):
    model, (x, y) = MODELS[name](), records(6)
    x[0, 0, 9, 9] = bad
    torch.testing.assert_close(clipped_sum(model, x, y, 1), clipped_sum(model, x[1:], y[1:], 1))
    assert not any(part.any() for part in clipped_sum(model, x[:1], y[:1], 1))


@given(st.sampled_from(list(MODELS)), st.integers(-40, 38))
def test_no_record_gives_more_than_the_clip_norm(name, power):
    x, y = records(1)
    parts = clipped_sum(MODELS[name](), x * 10.0**power, y, 0.5)
    assert math.hypot(*(part.double().norm() for part in parts)) <= 0.5 * (1 + 1e-5)


def test_frozen_and_unused_weights_count_as_zero():
    frozen = Custom(lambda self, x: self.b(self.a(x)))
    frozen.b.weight.requires_grad_(False)
    for model in (frozen, Custom(lambda self, x: self.a(input=x)), Custom(lambda self, x: (self.b(x), self.a(x))[1])):
        assert_is_the_loop(model, *records(5, (4,), 4), 0.5)


def test_the_model_is_left_as_it_was():
    model, (x, y) = cnn(), records(3)
    with torch.no_grad():
        assert all(part.any() and not part.requires_grad for part in clipped_sum(model, x, y, 1))
    assert all(weight.grad is None for weight in model.parameters())
    assert not any(layer._forward_hooks for layer in model)


def tied():
    model = Custom(lambda self, x: self.b(self.a(x)))
    model.b.weight = model.a.weight
    return model


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (nn.Sequential(nn.LayerNorm(4), nn.PReLU()), "LayerNorm '0' has weights of an unsupported kind; PReLU '1'"),
        (nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, affine=False)), "mixes the records"),
        (nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), "unsupported kind"),
        (tied(), "'a.weight' is used twice"),
        (Custom(lambda self, x: self.a(self.a(x))), "Linear 'a' is used twice"),
        (Custom(lambda self, x: self.a(x) @ self.a.weight), "'a.weight' is used twice"),
        (Custom(lambda self, x: self.a(x) + self.b.bias), "'b.bias' is used twice, or outside its layer"),
        (Custom(lambda self, x: self.a(x.repeat(2, 1))[: len(x)]), "one row for each record"),
    ],
)
def test_a_model_that_would_be_clipped_wrongly_is_refused(model, reason):
    with pytest.raises(BadInput, match=reason):
        clipped_sum(model, *records(3, (4,), 4), 1)
    assert not any(layer._forward_hooks for layer in model.modules())


@pytest.mark.parametrize("clip", [0, -1, math.inf, math.nan])
def test_a_bad_clip_norm_is_refused(clip):
    with pytest.raises(BadInput, match="clip norm"):
        clipped_sum(nn.Linear(4, 4), *records(3, (4,), 4), clip)
