"""Which of a user's modules are read as stock layers, and that those then give the same."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.functional import relu

from fedledger.learning.stack import stack_of

WIDTH, CALLS, SEEN, STRAY = 16, 0, [], nn.Linear(16, 3)


class Net(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run, self.conv, self.pool, self.head = run, nn.Conv2d(1, 4, 3), nn.MaxPool2d(2), nn.Linear(16, 3)
        self.inner, self.act, self.absent = nn.ModuleList([nn.Linear(16, 16), nn.Linear(16, 16)]), torch.tanh, None
        self.calls, self.seen, self.dice = 0, [], np.random.default_rng(0)

    def features(self, x):
        return self.pool(functional.relu(self.conv(x)))

    def flat(self, x):
        return self.features(x).flatten(1)

    def forward(self, x):
        return self.run(self, x)


def looped(m, x):
    count, *_ = x.shape
    x = m.features(x).reshape((count, -1))
    for layer in m.inner:
        x = layer(x) if layer is m.inner[-1] or m.absent else m.act(layer(x))
    return m.head(x)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "run",
    [
        looped,
        lambda m, x: m.head(m.features(x).view(-1, WIDTH)),
        lambda m, x: m.head(m.features(x).contiguous().view(x.size(0), -1).relu()),
        lambda m, x: m.head(relu(functional.max_pool2d(m.conv(x), 2), inplace=True).view(len(x), 16)),
        lambda m, x: functional.log_softmax(m.head(torch.flatten(functional.avg_pool2d(m.conv(x), 2), 1)), dim=1),
        lambda m, x: m.head(nn.functional.leaky_relu(m.flat(x.view(-1, 36).view(-1, 1, 6, 6)), 0.3)),
        lambda m, x: m.head(functional.dropout(m.flat(x), 0.5, m.training)),
        lambda m, x: m.head(m.flat(x).sigmoid() if m.training else m.flat(x)),
    ],
)
def test_a_line_of_stock_layers_is_read(run, training):
    model, x, found = Net(run).train(training), torch.randn(5, 1, 6, 6), []
    for call in (model, (stack := stack_of(model, [x])).outputs):
        torch.manual_seed(0)
        found.append(call(x))
    torch.testing.assert_close(*found)
    assert stack_of(model, [x]) is stack


def counting(m, x):
    m.calls += 1
    return m.flat(x)


def counting_globally(m, x):
    global CALLS
    CALLS += 1
    return m.flat(x)


def forgiving(m, x):
    try:
        x = x - x.mean(0)
    except Exception:
        x = x.relu()
    return m.flat(x)


def forgiving_within(m, x):
    def centred(x):
        try:
            return x - x.mean(0)
        except:  # noqa: E722
            return x

    return m.flat(centred(x))


def in_place(m, x):
    functional.relu(x, inplace=True)
    return m.flat(x)


def importing(m, x):
    from random import random

    return m.flat(x) if random() < 2 else x


@pytest.mark.parametrize(
    "run",
    [
        *(counting, counting_globally, forgiving, forgiving_within, in_place, importing),
        lambda m, x: m.flat(x.relu() if m.conv.__class__.__name__ == "Conv2d" else x),
        lambda m, x: m.flat(x.relu() if [f for f in [m.act] if f.__name__ == "tanh"] else x),
        lambda m, x: m.flat(x.relu() if "Conv" in f"{m.conv}" else x),
        lambda m, x: m.seen.append(1) or m.flat(x),
        lambda m, x: SEEN.append(1) or m.flat(x),
        lambda m, x, seen=SEEN: seen.append(1) or m.flat(x),
        lambda m, x: print() or m.flat(x),
        lambda m, x: m.flat(x) if random.random() < 2 else x,
        lambda m, x: m.flat(x) if m.dice.random() < 2 else x,
        lambda m, x: m.flat(x) if torch.rand(()) < 2 else x,
        lambda m, x: m.flat(x.relu() if len(x) == 1 else x),
        lambda m, x: m.flat(x.relu() if x.shape != (1, 1, 6, 6) else x),
        lambda m, x: m.flat(x.relu() if x.max() > 1 else x),
        lambda m, x: m.flat(x.relu() if isinstance(x, torch.Tensor) else x),
        lambda m, x: m.features(x).view(-1, 8),
        lambda m, x: m.features(x).view(1, -1),
        lambda m, x: m.features(x).flatten(),
        lambda m, x: m.flat(x).log_softmax(0),
        lambda m, x: m.flat(x) + m.flat(x),
        lambda m, x: STRAY(m.flat(x)),
        lambda m, x: (m.flat(x), m.flat(x))[0],
        lambda m, x: functional.linear(m.flat(x), m.head.weight),
    ],
)
def test_anything_else_is_not_read_and_leaves_no_trace(run):
    model = Net(run)
    assert stack_of(model, [torch.randn(5, 1, 6, 6)]) is None
    assert not (model.calls or model.seen or CALLS or SEEN)
