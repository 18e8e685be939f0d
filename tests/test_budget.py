import math
import multiprocessing
import os
import signal
import sqlite3
from contextlib import closing

import psutil
import pytest

from fedledger.common.errors import BadInput, FedledgerError
from fedledger.common.files import Unreadable
from fedledger.privacy.accountant import Mechanism, calibrate, epsilon
from fedledger.privacy.budget import Budget, BudgetSpent, Cost

DELTA = 1e-5
STEP = Mechanism(2, 0.1)
ROUND = Cost(STEP, 10, DELTA)
FORK = multiprocessing.get_context("fork")


def rounds(n):
    return epsilon({STEP: 10 * n}, DELTA)


def never():
    pytest.fail("produce was called")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a ?#% folder" / "budget.sqlite"


def test_a_new_budget_is_empty_private_and_not_held_open(path):
    budget = Budget(path)
    assert budget.spent(DELTA) == 0
    assert budget.release("a", "1", ROUND, lambda: b"one") == b"one"
    assert list(path.parent.iterdir()) == [path]
    assert path.stat().st_mode & 0o777 == 0o600
    assert str(path) not in [file.path for file in psutil.Process().open_files()]


def test_spending_outlives_restarts_and_federations(path):
    other = Mechanism(3, 1)
    Budget(path).release("a", "1", ROUND, bytes)
    Budget(path).release("a", "2", ROUND, bytes)
    Budget(path).release("b", "1", Cost(other, 1, DELTA), bytes)
    assert Budget(path).spent(DELTA, "a") == rounds(2)
    assert Budget(path).spent(DELTA, "c") == 0
    assert Budget(path).spent(DELTA) == epsilon({STEP: 20, other: 1}, DELTA)


def test_the_cost_is_on_disk_before_training(path):
    assert Budget(path).release("a", "1", ROUND, lambda: b"%r" % Budget(path).spent(DELTA)) == b"%r" % rounds(1)


@pytest.mark.parametrize("result", [b"", os.urandom(400_000)], ids=["empty", "large"])
def test_a_retry_gives_the_same_bytes_free(path, result):
    Budget(path).release("a", "1", ROUND, lambda: result)
    Budget(path).release("b", "1", ROUND, lambda: b"another federation's")
    assert Budget(path, ceiling=0).release("a", "1", ROUND, never) == result
    assert Budget(path).spent(DELTA) == rounds(2)


def test_only_the_latest_bytes_are_kept(path):
    budget = Budget(path)
    for key in range(10):
        budget.release("a", str(key), ROUND, lambda: os.urandom(400_000))
    assert path.stat().st_size < 1_000_000
    assert budget.release("a", "0", ROUND, lambda: b"anew") == b"anew"
    assert budget.spent(DELTA) == rounds(11)


def test_the_totals_are_those_of_the_charges(path):
    budget = Budget(path, math.inf)
    for key, (federation, cost) in enumerate(2 * [("a", ROUND), ("b", ROUND), ("a", Cost(None, 3, DELTA))]):
        with pytest.raises(ZeroDivisionError):
            budget.release(federation, str(key), cost, lambda: 1 / 0)
        budget.release(federation, str(key), cost, bytes)
    with closing(sqlite3.connect(path)) as db:
        query = "SELECT federation, noise, rate, sum(steps) FROM {} GROUP BY 1, 2, 3"
        totals, charges = (db.execute(query.format(table)).fetchall() for table in ("totals", "charges"))
        assert totals == charges == [("a", None, None, 6), ("a", 2, 0.1, 20), ("b", 2, 0.1, 20)]
        assert db.execute("SELECT count(*) FROM totals").fetchone() == (3,)


def test_a_retry_after_a_kill_uses_the_booking(path):
    budget = Budget(path, rounds(1))
    peer = FORK.Process(target=budget.release, args=("a", "1", ROUND, lambda: signal.raise_signal(signal.SIGKILL)))
    peer.start()
    peer.join()
    assert peer.exitcode == -signal.SIGKILL
    assert budget.spent(DELTA) == rounds(1)
    with pytest.raises(BudgetSpent):
        budget.release("a", "1", Cost(STEP, 11, DELTA), never)
    assert budget.release("a", "1", ROUND, lambda: b"one") == b"one"
    assert budget.spent(DELTA) == rounds(1)


def test_a_plan_may_reach_the_ceiling_and_not_pass_it(path):
    budget, step = Budget(path), calibrate(8, DELTA, 0.1, 50)
    for key in "12345":
        budget.check("a", Cost(step, 50, DELTA))
        budget.release("a", key, Cost(step, 10, DELTA), bytes)
    with pytest.raises(BudgetSpent, match=r"from epsilon 7\.99\d to 8\.\d+ at delta 1e-05, past its ceiling of 8"):
        budget.release("a", "6", Cost(step, 10, DELTA), never)
    assert 7.99 < budget.spent(DELTA) <= 8


def test_check_counts_other_federations_and_its_own_bookings_once(path):
    budget = Budget(path, rounds(3))
    budget.release("a", "1", ROUND, bytes)
    budget.release("b", "1", ROUND, bytes)
    budget.check("a", Cost(STEP, 20, DELTA))
    for federation, cost in [
        ("a", Cost(STEP, 21, DELTA)),
        ("c", Cost(STEP, 20, DELTA)),
        ("a", Cost(Mechanism(2.01, 0.1), 20, DELTA)),
    ]:
        with pytest.raises(BudgetSpent):
            budget.check(federation, cost)
    assert budget.spent(DELTA) == rounds(2)


def test_training_without_privacy_spends_everything(path):
    plain = Cost(None, 1, DELTA)
    with pytest.raises(BudgetSpent, match="to inf"):
        Budget(path).release("a", "1", plain, never)
    Budget(path, math.inf).release("a", "1", plain, bytes)
    assert Budget(path).spent(DELTA) == math.inf
    with pytest.raises(BudgetSpent):
        Budget(path).check("b", ROUND)


def test_racing_processes_release_one_result_for_one_charge(path):
    together, results = FORK.Barrier(4), FORK.Queue()

    def produce():
        together.wait(60)
        return os.urandom(16)

    def race():
        together.wait(60)
        results.put(Budget(path, math.inf).release("a", "1", ROUND, produce))

    peers = [FORK.Process(target=race) for _ in range(4)]
    for peer in peers:
        peer.start()
    released = {results.get(timeout=60) for _ in peers}
    for peer in peers:
        peer.join()
    assert len(released) == 1
    assert Budget(path).spent(DELTA) == rounds(1)


def test_a_slow_racer_pays_again_if_the_winners_bytes_are_gone(path):
    def slow():
        if Budget(path).spent(DELTA) == rounds(1):
            Budget(path).release("a", "1", ROUND, lambda: b"winner")
            Budget(path).release("a", "2", ROUND, bytes)
        return b"slow"

    assert Budget(path).release("a", "1", ROUND, slow) == b"slow"
    assert Budget(path).spent(DELTA) == rounds(3)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: b"not a database" * 100,
        lambda data: data[: len(data) // 2],
        lambda data: data[:20_000] + bytes(len(data) - 20_000),
    ],
    ids=["emptied", "overwritten", "cut", "zeroed"],
)
def test_a_damaged_file_is_an_error_and_is_left_alone(path, damage):
    Budget(path).release("a", "1", ROUND, bytes)
    path.write_bytes(damaged := damage(path.read_bytes()))
    with pytest.raises(Unreadable, match="is damaged"):
        Budget(path)
    assert path.read_bytes() == damaged


def test_a_file_that_vanishes_is_not_made_again(path):
    budget = Budget(path)
    path.unlink()
    with pytest.raises(FedledgerError, match="cannot be used"):
        budget.release("a", "1", ROUND, never)


def test_a_newer_format_is_refused(path):
    Budget(path)
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 2")
    with pytest.raises(Unreadable, match="has format 2"):
        Budget(path)


def test_bad_input_is_refused(path):
    with pytest.raises(BadInput, match="ceiling"):
        Budget(path, math.nan)
    with pytest.raises(BadInput, match="at least one step"):
        Cost(STEP, -10, DELTA)
    path.parent.touch()
    with pytest.raises(FedledgerError, match="cannot be created"):
        Budget(path)
