import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from fedledger.common.errors import BadInput
from fedledger.learning.modules import best_device, feed, trainable
from fedledger.learning.objective import Objective
from fedledger.learning.records import Records, arguments, size_of
from fedledger.learning.weights import Network
from fedledger.privacy import clipping, gradients
from fedledger.privacy.clipping import Clipper

DEVICE = best_device()


class Custom(nn.Module):
    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in (parts or {"a": nn.Linear(4, 4), "b": nn.Linear(4, 4)}).items():
            setattr(self, name, part)

    def forward(self, *given):
        return self.run(self, *given)


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 8, stride=2, padding=2), nn.Tanh(), nn.MaxPool2d(2, stride=1)),
        *(nn.Conv2d(16, 32, 4, stride=2), nn.Tanh(), nn.MaxPool2d(2, stride=1)),
        *(nn.Flatten(), nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, 10)),
    )


def flat(*layers):
    return nn.Sequential(*layers, nn.Flatten())


def tied():
    model = Custom(lambda m, x: m.b(m.a(x).tanh()))
    model.b.weight = model.a.weight
    return model


def tied_embedding():
    model = Custom(lambda m, x: m.b(m.a(x).mean(1)), a=nn.Embedding(9, 4, padding_idx=2), b=nn.Linear(4, 9))
    model.b.weight = model.a.weight
    return model


def partly_frozen():
    model = Custom(lambda m, x: m.b(m.a(x)))
    model.b.weight.requires_grad_(False)
    model.a.bias.requires_grad_(False)
    return model


def recurrent(kind, **options):
    def run(m, x):
        m.a.flatten_parameters()
        outputs, last = m.a(x if m.a.batch_first else x.transpose(0, 1))
        last = torch.cat(last, 2) if kind is nn.LSTM else last
        return outputs.mean(int(m.a.batch_first))[:, :3] + last.sum(0)[:, -3:]

    return lambda: Custom(run, a=kind(4, 5, **options))


def cell(kind):
    def run(m, x):
        state = m.a(x[:, 1], m.a(x[:, 0]))
        return state[0] if kind is nn.LSTMCell else state

    return lambda: Custom(run, a=kind(4, 3))


def attend(m, x):
    steps, _ = m.a(x, (torch.zeros(1, len(x), 8), torch.zeros(1, len(x), 8)))
    m.shown = m.b(steps).softmax(1)
    return (m.shown * steps).sum(1)


def by_hand(m, x):
    q, k, v = m.a(x + m.b(torch.arange(x.shape[1]))).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True).mean(2).flatten(1)


def with_buffer():
    model = Custom(lambda m, x: m.a(x * m.scale))
    model.register_buffer("scale", torch.rand(4))
    return model


def packed(m, x):
    lengths = (x[:, :, 0] > 0).sum(1).clamp(min=1).cpu()
    return m.a(nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))[1][0]


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, back: 2 * back)


ROW, STEPS, IMAGE, TOKENS = (4,), (6, 4), (1, 28, 28), "tokens"
MODELS = {
    "linear": (lambda: nn.Linear(4, 3, bias=False), ROW),
    "mlp": (lambda: nn.Sequential(nn.Flatten(), nn.Linear(784, 32), nn.ReLU(), nn.Linear(32, 10)), IMAGE),
    "cnn": (cnn, IMAGE),
    "channels-last": (lambda: cnn().to(memory_format=torch.channels_last), IMAGE),
    "conv3d, channels-last": (lambda: flat(nn.Conv3d(2, 3, 2)).to(memory_format=torch.channels_last_3d), (2, 3, 4, 3)),
    "pooled, channels-last": (
        lambda: flat(nn.Conv2d(2, 3, 2), nn.AdaptiveAvgPool2d(1)).to(memory_format=torch.channels_last),
        (2, 5, 4),
    ),
    "frames in the batch": (
        lambda: Custom(lambda m, x: m.a(x.reshape(-1, 2, 4)).reshape(len(x), -1), a=nn.Conv1d(2, 2, 3)),
        STEPS,
    ),
    "transposed convolution": (lambda: flat(nn.ConvTranspose1d(6, 2, 2)), STEPS),
    "rows, in place": (lambda: flat(nn.Linear(4, 4), nn.ReLU(inplace=True)), STEPS),
    "few rows, wide": (lambda: flat(nn.Linear(4, 40), nn.Tanh(), nn.Linear(40, 40)), STEPS),
    "embedding": (lambda: flat(nn.Embedding(9, 3, padding_idx=0, sparse=True)), TOKENS),
    "tied embedding": (tied_embedding, TOKENS),
    "lstm": (recurrent(nn.LSTM, batch_first=True, num_layers=2, bidirectional=True), STEPS),
    "lstm, projected": (recurrent(nn.LSTM, proj_size=3, bias=False), STEPS),
    "gru": (recurrent(nn.GRU, batch_first=True, num_layers=2), STEPS),
    "rnn": (recurrent(nn.RNN, bidirectional=True), STEPS),
    "rnn, relu": (recurrent(nn.RNN, nonlinearity="relu"), STEPS),
    **{kind.__name__: (cell(kind), STEPS) for kind in (nn.LSTMCell, nn.GRUCell, nn.RNNCell)},
    "lstm with attention": (lambda: Custom(attend, a=nn.LSTM(4, 8, batch_first=True), b=nn.Linear(8, 1)), STEPS),
    "multi-head attention": (
        lambda: Custom(
            lambda m, x: m.a(x, x, x, key_padding_mask=x[:, :, 0] > x[:, :1, 0])[0].mean(1),
            a=nn.MultiheadAttention(4, 2, batch_first=True),
        ),
        STEPS,
    ),
    "transformer": (
        lambda: flat(nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, 0, batch_first=True), 2)),
        STEPS,
    ),
    "attention by hand": (lambda: Custom(by_hand, a=nn.Linear(4, 12), b=nn.Embedding(6, 4)), STEPS),
    "norms": (lambda: flat(nn.LayerNorm(4), nn.GroupNorm(2, 6), nn.RMSNorm(4), nn.PReLU()), STEPS),
    "instance norm": (lambda: flat(nn.InstanceNorm1d(6, affine=True)), STEPS),
    "batch norm with frozen statistics": (lambda: flat(nn.Conv2d(1, 2, 9, 9), nn.BatchNorm2d(2)), IMAGE),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), ROW),
    "bare parameters": (
        lambda: Custom(lambda m, x: x @ m.a.T * m.b, a=nn.Parameter(torch.randn(3, 4)), b=nn.Parameter(torch.ones(()))),
        ROW,
    ),
    "tied": (tied, ROW),
    "reused": (lambda: Custom(lambda m, x: m.a(m.a(input=x).tanh())), ROW),
    "outside its layer": (lambda: Custom(lambda m, x: m.a(x) @ m.a.weight + m.b.bias), ROW),
    "unused": (lambda: Custom(lambda m, x: (m.b(x), m.a(x))[1]), ROW),
    "partly frozen": (partly_frozen, ROW),
    "buffer": (with_buffer, ROW),
    "squeezed": (lambda: Custom(lambda m, x: m.a(x).squeeze()), ROW),
    "several inputs": (
        lambda: Custom(lambda m, x, t: m.a(x) * m.b(t).sum(1), a=nn.Linear(4, 3), b=nn.Embedding(9, 3)),
        ROW,
        TOKENS,
    ),
    **{
        str(t): (lambda t=t: flat(nn.Conv1d(6, 2, 2), nn.Linear(3, 2)).to(t), STEPS)
        for t in (torch.double, torch.half, torch.bfloat16)
    },
}
IN_TURN = {
    "branching": (lambda: Custom(lambda m, x: m.a(x) if x.sum() > 0 else m.b(x)), ROW),
    "packed": (lambda: Custom(packed, a=nn.GRU(4, 3, batch_first=True)), STEPS),
    "own backward": (lambda: Custom(lambda m, x: x @ Doubled.apply(m.a.weight)), ROW),
    "counted embedding": (lambda: flat(nn.Embedding(9, 3, scale_grad_by_freq=True)), TOKENS),
}
ALL = MODELS | IN_TURN | {"embedding bag": (lambda: nn.EmbeddingBag(9, 3), TOKENS)}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def ready(model):
    network = Network(model)
    network.set_mode(True, statistics=False)
    return model


def records(n, *shapes, people=None):
    x = tuple(torch.randint(9, (n, 6)) if shape == TOKENS else torch.randn(n, *shape) for shape in shapes)
    return Records(x if len(x) > 1 else x[0], torch.randint(3, (n,)), people)


def case(name, n, people=None):
    make, *shapes = ALL[name]
    return ready(make()), records(n, *shapes, people=people)


def clipped_sum(model, some, clip, loss=None, mixed=False):
    return Clipper(model, some, clip, Objective(loss, mixed)).total(torch.arange(size_of(some)))


def norm(parts):
    return math.hypot(*(part.double().norm() for part in parts))


def by_loop(model, some, clip, loss=functional.cross_entropy):
    """One ordinary backward pass for each record, or for each person."""
    weights = trainable(model)
    expected = [torch.zeros_like(weight) for weight in weights]
    owners = torch.arange(len(some)) if some.people is None else some.people
    for owner in owners.unique():
        theirs = some.take((owners == owner).nonzero().flatten())
        given, y = feed(model, theirs.x), theirs.y.to(DEVICE)
        with DEVICE:
            outputs = torch.cat([model(*(part[i : i + 1] for part in given)).reshape(1, -1) for i in range(len(y))])
        parts = torch.autograd.grad(loss(outputs, y), weights, materialize_grads=True)
        if 0 < (size := norm(parts)) < math.inf:
            for total, part in zip(expected, parts, strict=True):
                total += part * min(1, clip / size)
    return expected


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=2e-4, atol=2e-5)


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize(("n", "clip"), [(0, 1), (1, 0.1), (6, 0.5), (4, 1e4)])
def test_the_sum_equals_a_loop_over_records(name, n, clip, monkeypatch):
    if name in MODELS:
        monkeypatch.setattr(clipping, "in_turn", None)
    model, some = case(name, n)
    expected = by_loop(model, some, clip)
    assert_same(clipped_sum(model, some, clip), expected)
    monkeypatch.setattr(clipping, "stack_of", lambda *_, **__: None)
    assert_same(clipped_sum(model, some, clip), expected)


@pytest.mark.parametrize("name", ALL)
def test_the_sum_equals_a_loop_over_people(name):
    model, some = case(name, 11, torch.tensor([5, 0, 5, 8, 8, 5, 3, 8, 3, 8, 1]))
    assert_same(clipped_sum(model, some, 0.3), by_loop(model, some, 0.3))


@pytest.mark.parametrize("name", ["mlp", "embedding", "lstm", "branching"])
@pytest.mark.parametrize("people", [None, torch.tensor([0] * 7 + [1, 1])])
def test_little_memory_gives_the_same_sum(name, people):
    model, some = case(name, 9, people)
    clipper = Clipper(model, some, 0.3, Objective())
    clipper._room = 1
    assert_same(clipper.total(torch.arange(size_of(some))), by_loop(model, some, 0.3))


@pytest.mark.parametrize("people", [None, torch.tensor([0, 1, 0, 2, 0])])
def test_a_muted_record_counts_as_zero(people):
    model, some = case("tied", 5, people)
    some.x[0] = math.nan
    muted = Records(some.x, some.y, people, torch.tensor([True, True, False, False, False]))
    assert size_of(muted) == size_of(some)
    assert_same(clipped_sum(model, muted, 0.3), by_loop(model, some.take(torch.arange(2, 5)), 0.3))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@given(st.integers(1, 3), st.data())
def test_every_kind_of_convolution(axes, data):
    def sizes(low, high):
        return st.tuples(*[st.integers(low, high)] * axes)

    groups, padding = data.draw(st.integers(1, 3)), data.draw(sizes(0, 2) | st.sampled_from(["same", "valid"]))
    layer = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[axes - 1](
        *(groups * data.draw(st.integers(1, 3)) for _ in range(2)),
        kernel_size=data.draw(sizes(1, 3)),
        stride=1 if padding == "same" else data.draw(sizes(1, 3)),
        padding=padding,
        dilation=data.draw(sizes(1, 2)),
        groups=groups,
        bias=data.draw(st.booleans()),
        padding_mode=data.draw(st.sampled_from(["zeros", "reflect", "replicate", "circular"])),
    )
    some = records(3, (layer.in_channels, *(5, 6, 7)[:axes]))
    model = ready(nn.Sequential(layer, nn.Tanh(), nn.Flatten(), nn.Linear(layer(some.x)[0].numel(), 3)))
    for loss in (None, functional.cross_entropy):  # With a loss of its own, no model runs as a stack.
        clipper = Clipper(model, some, 0.5, Objective(loss))
        assert_same(clipper.total(torch.arange(3)), by_loop(model, some, 0.5))
        assert clipper._method is gradients.at_once


WEIGHTS = torch.tensor([1.0, 5.0, 0.5])


@pytest.mark.parametrize("fits", [True, False], ids=["at once", "in turn"])
@pytest.mark.parametrize(
    ("width", "y", "loss", "meant"),
    [
        (1, [0, 1, 1], None, lambda o, y: functional.binary_cross_entropy_with_logits(o[:, 0], y.float())),
        (1, [0.5, 1, -2], None, lambda o, y: (o[:, 0] - y).square().mean()),
        (2, [[0.5, 1], [0, 1], [2, 3]], None, functional.mse_loss),
        (1, [0.5, 1, -2], nn.L1Loss(), lambda o, y: (o[:, 0] - y).abs().mean()),
        (1, [0, 1, 1], nn.BCEWithLogitsLoss(), lambda o, y: functional.softplus((1 - 2 * y) * o[:, 0]).mean()),
        (3, [0, 1, 2], nn.CrossEntropyLoss(WEIGHTS), lambda o, y: WEIGHTS[y.item()] * functional.cross_entropy(o, y)),
    ],
)
def test_losses(width, y, loss, meant, fits):
    model = ready(Custom(lambda m, x: m.a(x) if fits or x.sum() < 1e9 else x, a=nn.Linear(4, width)))
    some = Records(torch.randn(3, 4), torch.tensor(y))
    assert_same(clipped_sum(model, some, 100, loss), by_loop(model, some, 100, meant))


def test_each_record_has_its_own_dropout_mask():
    model = ready(Custom(lambda m, x: functional.dropout(m.a.expand_as(x), 0.5), a=nn.Parameter(torch.ones(500))))
    (total,) = clipped_sum(model, records(4, (500,)), 1e4, lambda outputs, y: outputs.sum())
    assert total.unique().tolist() == [0, 2, 4, 6, 8]


def remember(m, x):
    m.last, before = x.detach(), getattr(m, "last", 0)
    return m.a(x + before)


def accumulate(m, x):
    m.scale += x.detach().sum(0)
    m.a.weight.data += x.detach().sum(0)
    return m.a(x * m.scale)


@pytest.mark.parametrize(
    "run",
    [
        lambda m, x: m.a(x - x.mean(0) / 2),
        lambda m, x: m.a(x).cumsum(0),
        lambda m, x: m.a(x / 255 if x.max() > 50 else x),
        remember,
        accumulate,
    ],
)
def test_a_model_that_mixes_records_leaks_nothing(run):
    model, some = with_buffer(), records(6, ROW)
    model.run, some.x[0] = run, 100
    before = copy.deepcopy(ready(model).state_dict())
    whole, without = clipped_sum(model, some, 0.5), clipped_sum(model, some.take(torch.arange(1, 6)), 0.5)
    assert norm(without) > 0.1 and norm(a - b for a, b in zip(whole, without, strict=True)) <= 0.5001
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not hasattr(model, "last")


@pytest.mark.parametrize("name", ["mlp", "cnn", "few rows, wide", "lstm", "transformer", "tied", "branching"])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_record_that_is_not_finite_counts_as_zero(name, bad):
    model, some = case(name, 4)
    some.x[0] = bad
    assert_same(clipped_sum(model, some, 1), clipped_sum(model, some.take(torch.arange(1, 4)), 1))
    assert not any(part.any() for part in clipped_sum(model, some.take(torch.arange(1)), 1))


def test_a_loss_cannot_remember_a_record():
    def run(m, outputs, y):
        m.seen = m.seen + outputs.detach().abs().sum()
        return m.seen * functional.cross_entropy(outputs, y)

    (model, some), loss = case("linear", 4), Custom(run, seen=torch.zeros(()))
    expected = by_loop(model, some, 1e4, lambda o, y: o.detach().abs().sum() * functional.cross_entropy(o, y))
    assert_same(clipped_sum(model, some, 1e4, loss), expected)
    assert loss.seen == 0


def test_a_record_on_which_the_model_fails_counts_as_zero(caplog):
    model, some = ready(Custom(lambda m, x: m.a(x) * (1 / float(x[0, 0])))), records(4, ROW)
    some.x[0] = 0
    assert_same(clipped_sum(model, some, 1), by_loop(model, some.take(torch.arange(1, 4)), 1))
    assert "counts as zero" in caplog.text


@given(st.sampled_from(list(MODELS)), st.integers(-40, 38), st.booleans())
def test_no_record_gives_more_than_the_clip_norm(name, power, mixed):
    model, some = case(name, 1)
    for part in arguments(some.x):
        part *= 10.0**power if part.is_floating_point() else 1
    assert norm(clipped_sum(model, some, 0.5, mixed=mixed)) <= 0.5 * (1 + 1e-5)


def test_terms_that_cancel_cannot_hide_a_norm():
    model = ready(Custom(lambda m, x: m.a(x[:, 0]) - m.a(x[:, 1]), a=nn.Linear(64, 64, bias=False)))
    nn.init.zeros_(model.a.weight)
    for _ in range(20):
        x = 1e4 * torch.randn(1, 1, 64) + torch.randn(1, 2, 64)
        assert norm(clipped_sum(model, Records(x, torch.tensor([0])), 0.5)) <= 0.5


@pytest.mark.parametrize("name", MODELS)
def test_mixed_precision_gives_nearly_the_same_sum(name, monkeypatch):
    monkeypatch.setattr(clipping, "in_turn", None)
    model, some = case(name, 8)
    found, expected = clipped_sum(model, some, 0.5, mixed=True), by_loop(model, some, 0.5)
    assert [part.dtype for part in found] == [part.dtype for part in expected]
    assert norm(a - b for a, b in zip(found, expected, strict=True)) < 0.15 * norm(expected)


def test_the_model_is_left_as_it_was():
    model, some = case("lstm with attention", 3)
    with torch.no_grad():
        assert all(not part.requires_grad for part in clipped_sum(model, some, 1))
        assert norm(clipped_sum(model, some, 1)) > 0.1
    assert all(weight.grad is None for weight in model.parameters()) and not hasattr(model, "shown")


@pytest.mark.parametrize("clip", [0, -1, math.inf, math.nan])
def test_a_bad_clip_norm_is_refused(clip):
    with pytest.raises(BadInput, match="clip norm"):
        clipped_sum(*case("linear", 3), clip)
