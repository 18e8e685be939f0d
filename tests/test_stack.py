"""The fast path for sequences of stock layers, against PyTorch's own autograd."""

import copy
import gc
import math
import pickle
import weakref
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from fedledger.learning import kernels, stack
from fedledger.learning.objective import Objective, default_losses, default_slopes
from fedledger.learning.parts import Outer
from fedledger.learning.records import Records
from fedledger.learning.stack import stack_of
from fedledger.learning.training import Descent, descend, plain_gradients
from fedledger.learning.weights import Network
from fedledger.privacy.accountant import Mechanism
from fedledger.privacy.clipping import Clipper
from fedledger.privacy.dpsgd import private_gradients
from fedledger.privacy.randomness import Randomness

CPU = torch.device("cpu")
ACTIVATIONS = [nn.ReLU, nn.Tanh, nn.Sigmoid, nn.Identity, lambda: nn.Sequential(nn.GELU(), nn.ELU(inplace=True))]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@st.composite
def models(draw):
    """A model of random layers, and seven records for it."""
    torch.manual_seed(0)
    axes = draw(st.integers(0, 2))
    x = first = torch.randn(7, draw(st.integers(1, 3)), *(draw(st.integers(3, 9)) for _ in range(axes))).double()

    def sizes(low, high):
        return tuple(draw(st.integers(low, min(high, max(low, size)))) for size in x.shape[2:])

    def spatial(name):
        return getattr(nn, f"{name}{x.dim() - 2}d")

    def convolution():
        stride, padding = (1, "same") if draw(st.booleans()) else (sizes(1, 3), sizes(0, 2))
        return spatial("Conv")(
            x.shape[1], draw(st.integers(1, 6)), sizes(1, 4), stride, padding, bias=draw(st.booleans())
        )

    def pool():
        size = min(draw(st.integers(1, 3)), *x.shape[2:])
        name, stride = draw(st.sampled_from(["MaxPool", "MaxPool", "AvgPool"])), draw(st.integers(1, 3))
        return spatial(name)(size, stride, draw(st.sampled_from([0, 0, size // 2])))

    anywhere = [
        lambda: draw(st.sampled_from(ACTIVATIONS))(),
        lambda: draw(st.sampled_from(ACTIVATIONS[:2]))(),
        lambda: nn.Linear(x.shape[-1], draw(st.integers(1, 5)), bias=draw(st.booleans())),
        lambda: (
            nn.GroupNorm(2 - x.shape[1] % 2, x.shape[1], 0.1, affine=draw(st.booleans()))
            if x[0].numel() > 2
            else nn.Tanh()
        ),
        lambda: nn.LayerNorm(x.shape[draw(st.integers(1, x.dim() - 1)) :], 0.1, bias=draw(st.booleans())),
        lambda: nn.Flatten(draw(st.integers(1, x.dim() - 1))),
    ]
    layers = []
    for _ in range(draw(st.integers(1, 7))):
        layers.append(draw(st.sampled_from([convolution, pool] * 3 * (x.dim() > 2) + anywhere))().double())
        for weight in layers[-1].parameters():
            weight.requires_grad_(draw(st.integers(0, 5)) < 5).detach().normal_(0, 0.5)
        x = layers[-1](x.clone())
    model = nn.Sequential(nn.Sequential(*layers), nn.Flatten(), nn.Linear(x[0].numel(), 3)).double()
    return model, Records(first, torch.arange(7) % 3)


def each_by_autograd(model, records):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    losses = [
        functional.cross_entropy(model(x[None].clone()), y[None]) for x, y in zip(records.x, records.y, strict=True)
    ]
    return [torch.autograd.grad(loss, weights) for loss in losses]


def summed(gradients, factors):
    return [sum(f * part for f, part in zip(factors, parts, strict=True)) for parts in zip(*gradients, strict=True)]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@settings(max_examples=100)
@given(models(), st.sampled_from([torch.float64, torch.float32]))
def test_any_stack_equals_autograd(case, kind):
    model, records = case[0].to(kind), Records(case[1].x.to(kind), case[1].y)
    near = (
        {"rtol": 1e-3, "atol": 1e-4} if kind == torch.float32 else {"rtol": 1e-4, "atol": 1e-5}
    )  # Norms have a margin.
    each, before = each_by_autograd(model, records), records.x.clone()
    torch.testing.assert_close(stack_of(model, [records.x]).outputs(records.x), model(records.x.clone()), **near)

    clipper = Clipper(model, records, 0.5, Objective())
    for rows in ([3, 1], [0, 1, 2, 3, 4, 5, 6], [5], [2, 6]):  # Programs of several sizes share their buffers.
        some = [each[row] for row in rows]
        factors = [0.5 / max(0.5, math.hypot(*(part.norm() for part in parts))) for parts in some]
        torch.testing.assert_close(clipper.total(torch.tensor(rows)), summed(some, factors), **near)
    assert clipper._stack

    found = [torch.zeros_like(part) for part in each[0]]
    next(plain_gradients(model, records, 7))(found, 1.0)
    torch.testing.assert_close(found, summed(each, [1 / 7] * 7), **near)
    assert torch.equal(records.x, before)


def small():
    return nn.Sequential(nn.Conv2d(1, 4, 3, 2, 1), nn.Tanh(), nn.MaxPool2d(2, 1), nn.Flatten(), nn.Linear(36, 3))


def images(n):
    return Records(torch.randn(n, 1, 8, 8), torch.arange(n) % 3)


def hooked(model):
    model.register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize("room", [2**22, 2000], ids=["whole", "in passes"])
@pytest.mark.parametrize("loss", [None, lambda outputs, y: outputs.sub_(y.float().mean()).mean(0).square().mean() / 4])
@pytest.mark.parametrize("descent", [Descent(), Descent(clip=0.1, proximal=0.5)])
def test_a_round_is_the_same_as_by_autograd(room, loss, descent, monkeypatch):
    monkeypatch.setattr(stack, "CACHE_FLOATS", room)
    model, records, updates = small(), images(23), []
    for each in (copy.deepcopy(model), hooked(model)):
        torch.manual_seed(1)
        network, gradients = Network(each, CPU), plain_gradients(each, records, 10, Objective(loss))
        updates.append(descend(network, network.weights(), gradients, 5, 0.3, descent))
    torch.testing.assert_close(*updates)


class Replacing(torch.optim.SGD):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.data = weight.data - self.param_groups[0]["lr"] * weight.grad


@pytest.mark.parametrize("private", [False, True])
def test_an_optimiser_may_put_new_tensors_in_the_weights(private):
    network, records, updates = Network(small(), CPU), images(23), []
    model, base = network.module, network.weights()
    for kind in (torch.optim.SGD, Replacing):
        torch.manual_seed(1)
        noisy = private_gradients(model, records, Mechanism(0.1, 0.5), Randomness(1))
        gradients = noisy if private else plain_gradients(model, records, 10)
        updates.append(descend(network, base, gradients, 5, 0.3, Descent(partial(kind, lr=0.3), proximal=0.5)))
    torch.testing.assert_close(*updates)


def test_a_reused_layer_does_not_write_out_each_records_gradient():
    model = nn.Sequential(shared := nn.Linear(64, 64), nn.Tanh(), shared)
    records = Records(torch.randn(9, 64), torch.arange(9))
    clipper = Clipper(model, records, 1e6, Objective())
    assert isinstance(clipper._parts(torch.arange(9)[:, None], torch.ones(9, 1))[shared.weight], Outer)
    torch.testing.assert_close(clipper.total(torch.arange(9)), summed(each_by_autograd(model, records), [1] * 9))


def test_a_table_may_lie_by_columns():
    model, x = nn.Sequential(nn.GroupNorm(2, 6), nn.Linear(6, 2)), torch.randn(6, 5).T
    torch.testing.assert_close(stack_of(model, [x]).outputs(x), model(x))


@pytest.mark.parametrize("size", [2, 3])
def test_the_gradient_goes_to_the_first_of_equal_maxima(size):
    model = nn.Sequential(nn.Conv2d(2, 1, 1), nn.MaxPool2d(size, 1), nn.Flatten())
    model[0].weight.detach().copy_(torch.tensor([1.0, 0]).view(1, 2, 1, 1))  # The second channel marks the place.
    records = Records(torch.cat([torch.randint(2, (9, 1, 5, 5)), torch.randn(9, 1, 5, 5)], 1), torch.arange(9))
    found = Clipper(model, records, 1e6, Objective()).total(torch.arange(9))
    torch.testing.assert_close(found, summed(each_by_autograd(model, records), [1] * 9))


def test_dropout_differs_by_record_and_obeys_the_mode():
    model = nn.Sequential(nn.Linear(1, 2000), nn.Dropout(0.5))
    model[0].weight.detach().zero_(), model[0].bias.detach().zero_()
    clipper = Clipper(model, Records(torch.ones(3, 1), torch.full((3, 2000), -1000.0)), 1e6, Objective())
    assert clipper.total(torch.arange(3))[1].round().unique().tolist() == [0, 2, 4, 6]
    model.eval()
    assert clipper.total(torch.arange(3))[1].round().unique().tolist() == [3] and clipper._stack


class Subclass(nn.Linear):
    def forward(self, x):
        return super().forward(x - x.mean(0))


class Wrapped(nn.Module):
    def forward(self, x):
        return x.relu()

    def _call_impl(self, x):
        return self.forward(x.cumsum(0))


def patched(layer, name):
    setattr(layer, name, lambda x, *_: x.cumsum(0))
    return layer


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (Subclass(4, 4), (4,)),
        (hooked(nn.ReLU()), (4,)),
        (hooked(nn.Sequential(nn.ReLU())), (4,)),
        (patched(nn.ReLU(), "forward"), (4,)),
        (patched(nn.Conv1d(4, 4, 1), "_conv_forward"), (4, 4)),
        (Wrapped(), (4,)),
        (nn.utils.spectral_norm(nn.Linear(4, 4)), (4,)),
        (nn.BatchNorm1d(4), (4,)),
        (nn.Softmax(0), (4,)),
        (nn.Flatten(0), (4,)),
        (nn.Unflatten(0, (2, 2)), (4,)),
        (nn.Linear(4, 4), ()),
        (nn.LayerNorm((4, 4)), (4,)),
        (nn.Conv1d(4, 4, 1), (4,)),
        (nn.Conv2d(4, 4, 1), (4, 4)),
        (nn.MaxPool2d(2), (4,)),
    ],
)
def test_what_could_mix_records_is_no_stack(layer, shape):
    assert stack_of(nn.Sequential(layer), [torch.zeros(4, *shape)]) is None


def test_a_global_hook_is_obeyed():
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert stack_of(small(), [images(1).x]) is None


def test_a_stack_follows_its_model_and_leaves_no_mark_on_it():
    model, records = small(), images(5)
    names = vars(model).keys() | model.state_dict().keys()

    def resize():
        model[0].stride, model[0].padding, model[2].stride = 1, 0, 2

    for change in (model.eval, resize, model.double, partial(model[0].requires_grad_, False)):
        change()
        found = Clipper(model, records, 1e6, Objective()).total(torch.arange(5))
        twin = pickle.loads(pickle.dumps(model))
        expected = each_by_autograd(twin, Records(records.x.to(found[0].dtype), records.y))
        torch.testing.assert_close(found, summed(expected, [1] * 5))
        x = records.x.to(found[0].dtype)
        torch.testing.assert_close(stack_of(model, [x]).outputs(x), twin(x))
    assert vars(model).keys() | model.state_dict().keys() == names
    gone = weakref.ref(model[4])
    model = change = None
    gc.collect()
    assert gone() is None


def test_a_record_that_is_not_finite_leaves_nothing_in_the_buffers():
    model, records = small(), images(4)
    records.x[0] = math.nan
    clipper = Clipper(model, records, 1, Objective())
    before = clipper.total(torch.arange(1, 4))
    assert not any(total.any() for total in clipper.total(torch.arange(1)))
    torch.testing.assert_close(clipper.total(torch.arange(4)), before)
    torch.testing.assert_close(clipper.total(torch.arange(1, 4)), before, rtol=0, atol=0)


def test_tanh_is_right_to_rounding():
    x = torch.cat(
        [torch.linspace(-12, 12, 100_001), torch.tensor([0, 1e-30, 3e38, -3e38, math.inf, -math.inf, math.nan])]
    )
    found = kernels.tanh(x, torch.empty_like(x))
    torch.testing.assert_close(found.double(), x.double().tanh(), rtol=0, atol=2e-7, equal_nan=True)


@pytest.mark.parametrize(("width", "y"), [(3, [2, 0]), (1, [0, 1]), (1, [0.5, -1]), (2, [[0.5, 1], [2, 0]])])
def test_the_default_slopes_are_those_of_the_default_losses(width, y):
    outputs, y = torch.randn(2, width, requires_grad=True), torch.tensor(y)
    (expected,) = torch.autograd.grad(default_losses(outputs, y).sum(), outputs)
    torch.testing.assert_close(default_slopes(outputs.detach(), y), expected)
