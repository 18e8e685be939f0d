import math
import subprocess
import sys

import dp_accounting
import pytest
from dp_accounting.pld import PLDAccountant
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

from fedledger.common.errors import BadInput
from fedledger.privacy.accountant import MIN_NOISE, Mechanism, calibrate, epsilon


def spread(low, high):
    return st.floats(math.log(low), math.log(high)).map(lambda power: min(high, max(low, math.exp(power))))


def reference(steps, delta, spacing):
    accountant = PLDAccountant(value_discretization_interval=spacing)
    for mechanism, count in steps.items():
        gaussian = dp_accounting.GaussianDpEvent(mechanism.noise)
        accountant.compose(dp_accounting.PoissonSampledDpEvent(mechanism.rate, gaussian), count)
    return accountant.get_epsilon(delta)


def exact(noise, rate, delta):
    """Epsilon for one step, from the closed form of its delta."""

    def excess(eps):
        z = noise * math.log((math.expm1(eps) + rate) / rate) + 0.5 / noise
        return rate * stats.norm.sf(z - 1 / noise) - (math.expm1(eps) + rate) * stats.norm.sf(z) - delta

    return optimize.brentq(excess, 0, 400) if excess(0) > 0 else 0.0


def test_the_baseline_workload():
    mechanism = calibrate(4, 1e-5, 512 / 5800, 240)
    assert mechanism.noise == pytest.approx(1.71, abs=0.005)
    assert 3.996 < epsilon({mechanism: 240}, 1e-5) <= 4
    assert epsilon({mechanism: 240}, 1e-5) == pytest.approx(reference({mechanism: 240}, 1e-5, 1e-3), rel=5e-4)


def test_no_steps_cost_nothing():
    assert epsilon({}, 1e-5) == epsilon({Mechanism(1, 0.5): 0}, 1e-5) == 0


@given(spread(0.08, 150), spread(1, 200_000).map(round), spread(1e-10, 0.1))
@example(0.11, 200_000, 1e-10)
@example(106, 200_000, 1e-10)
def test_rate_one_is_the_analytic_gaussian(noise, steps, delta):
    truth = exact(noise, 1, delta)
    assert truth <= epsilon({Mechanism(noise * math.sqrt(steps), 1): steps}, delta) <= truth * 1.001 + 2e-4


@settings(max_examples=25)
@given(spread(0.08, 100), spread(1e-4, 1), spread(1e-10, 0.1))
@example(0.81, 1e-4, 1e-10)
def test_one_step_is_the_closed_form(noise, rate, delta):
    truth = exact(noise, rate, delta)
    assert truth <= epsilon({Mechanism(noise, rate): 1}, delta) <= truth * 1.001 + 2e-4


@given(st.dictionaries(spread(0.5, 100), st.integers(1, 10), min_size=2, max_size=4), spread(1e-10, 0.1))
def test_different_gaussians_compose_to_one(counts, delta):
    truth = exact(sum(count / noise**2 for noise, count in counts.items()) ** -0.5, 1, delta)
    steps = {Mechanism(noise, 1): count for noise, count in counts.items()}
    assert truth <= epsilon(steps, delta) <= truth * 1.001 + 2e-4


@settings(max_examples=12)
@given(
    st.dictionaries(
        st.builds(Mechanism, spread(0.8, 5), spread(0.01, 0.2)), spread(1, 2000).map(round), min_size=1, max_size=2
    ),
    spread(1e-9, 0.1),
)
@example({Mechanism(0.6, 0.001): 200_000}, 1e-5)
def test_epsilon_agrees_with_dp_accounting(steps, delta):
    assert epsilon(steps, delta) == pytest.approx(reference(steps, delta, 2e-4), rel=3e-3, abs=2e-4)


def test_many_rare_samples_agree_with_dp_accounting():
    steps = {Mechanism(2, 1e-4): 200_000}
    assert epsilon(steps, 1e-6) == pytest.approx(reference(steps, 1e-6, 2e-6), rel=1e-3)


@settings(max_examples=10)
@given(spread(0.05, 100), spread(1e-10, 1e-3), spread(0.005, 1), spread(2, 3000).map(round))
def test_calibration_finds_the_least_noise(target, delta, rate, steps):
    found = calibrate(target, delta, rate, steps)
    assert found.rate == rate
    assert epsilon({found: steps - 1}, delta) < epsilon({found: steps}, delta) <= target
    assert epsilon({Mechanism(found.noise / 1.001, rate): steps}, delta) > target


def test_there_is_noise_even_when_delta_alone_would_do():
    assert calibrate(1, 0.1, 0.01, 1).noise == MIN_NOISE


def test_a_huge_loss_is_still_bounded():
    mean = 200_000 / (2 * MIN_NOISE**2)
    assert mean < epsilon({Mechanism(MIN_NOISE, 1): 200_000}, 1e-10) < mean * 1.01


@pytest.mark.parametrize(
    "call",
    [
        lambda: Mechanism(0, 0.5),
        lambda: Mechanism(math.nan, 0.5),
        lambda: Mechanism(1, 0),
        lambda: Mechanism(1, 1.1),
        lambda: epsilon({Mechanism(1, 1): -1}, 1e-5),
        lambda: epsilon({Mechanism(1, 1): 10**9}, 1e-5),
        lambda: epsilon({Mechanism(1, 1): 1}, 0),
        lambda: calibrate(math.inf, 1e-5, 0.1, 10),
        lambda: calibrate(1, 1e-5, 0.1, 0),
    ],
)
def test_what_cannot_be_accounted_is_refused(call):
    with pytest.raises(BadInput, match="accountant needs"):
        call()


def test_a_private_step_imports_nothing_slow(tmp_path):
    code = """
import sys, torch
from fedledger.privacy import accountant, budget, dpsgd, randomness
model = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 2), torch.nn.Flatten(), torch.nn.Linear(2, 2))
x, y = torch.ones(2, 1, 2, 2), torch.arange(2)
next(dpsgd.private_gradients(model, dpsgd.Records(x, y), accountant.calibrate(4, 1e-5, 1, 1), randomness.Randomness()))
print({"scipy", "sympy", "opacus", "dp_accounting", "torch._dynamo"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == "set()\n"
