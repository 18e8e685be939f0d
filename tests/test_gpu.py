"""What only a GPU can show. The tests of clipping and training also run on one when it is there."""

import copy
import multiprocessing

import numpy as np
import pytest
import torch
from torch import nn

from fedledger.learning.agreement import Agreement
from fedledger.learning.recipe import Recipe
from fedledger.learning.records import Records
from fedledger.learning.settlement import settle
from fedledger.learning.state import Memory, Model, State, Update
from fedledger.learning.tasks import load_task
from fedledger.learning.validation import Validation
from fedledger.learning.weights import Network
from fedledger.node.preflight import check_model
from fedledger.node.trainer import Trainer
from fedledger.planfile import load_plan
from fedledger.privacy.randomness import Randomness

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CPU, GPU = torch.device("cpu"), torch.device("cuda")


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(8, 32, 2, batch_first=True, dropout=0.1), nn.Linear(256, 10)

    def forward(self, x):
        return self.head(self.lstm(x.view(-1, 8, 8), (torch.zeros(2, len(x), 32),) * 2)[0].flatten(1))


def convolutional():
    return nn.Sequential(nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 32, 3), nn.Tanh(), nn.Conv2d(32, 32, 3), nn.Flatten())


MODELS = {
    "mlp": lambda: nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)),
    "cnn": lambda: nn.Sequential(convolutional(), nn.Linear(512, 10)),
    "frozen cnn": lambda: nn.Sequential(convolutional().requires_grad_(False), nn.Linear(512, 10)),
    "lstm": Recurrent,
    "transformer": lambda: nn.Sequential(
        nn.Unflatten(1, (4, 16)),
        nn.TransformerEncoderLayer(16, 2, 32, batch_first=True),
        nn.Flatten(),
        nn.Linear(64, 10),
    ),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("setting", ["privacy.mode=off", "training.precision=mixed"])
@pytest.mark.parametrize("devices", [(GPU, CPU), (CPU, GPU)], ids=["gpu leads", "cpu leads"])
def test_cpu_and_gpu_replicas_reach_the_same_bits(name, setting, devices):
    torch.manual_seed(0)
    plan, module = load_plan(None, [setting, "training.lr=0.5"]), MODELS[name]()
    task, training = load_task(plan, 0), Network(copy.deepcopy(module))
    shards = [task.train(np.arange(i, 1100, 4)) for i in range(4)]
    shards.append(Records(shards[0].x, 9 - shards[0].y))
    check_model(plan, training, Recipe(), shards[0])
    trainer, networks = (
        Trainer(plan, training, Recipe(), shards[0]),
        [Network(copy.deepcopy(module), d) for d in devices],
    )
    states = [State(Memory(), {0: Model(n.weights(), Validation(n, task.validation()))}) for n in networks]
    for number in range(1, 5):
        changes = [
            trainer.train(number, states[0].base.weights, shard, Randomness(i)) for i, shard in enumerate(shards)
        ]
        updates, proposal = [Update(str(i), 275, c) for i, c in enumerate(changes)], Agreement(plan.round.tolerance)
        led = settle(plan, number, states[0], updates, proposal)
        followed = settle(plan, number, states[1], updates, Agreement(plan.round.tolerance, proposal.numbers))
        assert torch.equal(led.model.weights, followed.model.weights) and led.shares == followed.shares
        states = [State(o.memory, {**s.models, number: o.model}) for s, o in zip(states, (led, followed), strict=True)]
    assert [next(n.module.parameters()).device.type for n in networks] == [device.type for device in devices]
    assert led.loss < led.memory.first_loss


@pytest.mark.parametrize("name", ["mlp", "cnn", "frozen cnn"])
def test_a_private_round_is_the_same_on_either_device(name):
    plan, module = load_plan(None, ["training.lr=0.5"]), MODELS[name]()
    records, base = load_task(plan, 0).train(np.arange(300)), Network(module).weights()
    trainers = [Trainer(plan, Network(copy.deepcopy(module), device), Recipe(), records) for device in (CPU, GPU)]
    on_cpu, on_gpu = (trainer.train(1, base, records, Randomness(1)) for trainer in trainers)
    assert (on_gpu - on_cpu).norm() < 1e-3 * on_cpu.norm()


@pytest.mark.parametrize("n", [5, 5_000_000])
def test_the_noise_is_the_same_on_either_device(n):
    on_cpu, on_gpu = (Randomness(1).normals(n, 0.5, device) for device in (CPU, GPU))
    for _ in range(4):
        torch.testing.assert_close(next(on_gpu).cpu(), next(on_cpu), rtol=1e-5, atol=1e-6)


CHILD = """
from torch import nn, ones
from fedledger.learning.weights import Network
network = Network(nn.Linear(2, 2))
assert network.outputs(ones(6), ones(1, 2)).tolist() == [[3, 3]] and network.place().type == device
"""


@pytest.mark.parametrize(("method", "device"), [("fork", "cpu"), ("forkserver", "cuda")])
def test_a_child_of_a_process_that_uses_cuda_can_score(method, device):
    exec(CHILD, {"device": "cuda"})
    context = multiprocessing.get_context(method)
    multiprocessing.set_forkserver_preload(["fedledger.node.trainer"])
    child = context.Process(target=exec, args=(CHILD, {"device": device}))
    child.start()
    child.join(120)
    assert child.exitcode == 0
