"""The fork server, and a helper that is forked from it."""

import os
import signal
import subprocess
import sys
from contextlib import closing

import pytest

from fedledger.common.errors import BadInput, FedledgerError
from fedledger.network.processes import MAX_DEATHS, Helper
from support.subject import Subject


@pytest.fixture
def helper():
    said = []
    with closing(Helper(Subject, {}, said.append, None)) as helper:
        helper.said = said
        yield helper


def test_a_helper_keeps_its_state_and_passes_on_words_and_errors(helper):
    assert [helper.call("count"), helper.call("count")] == [1, 2]
    with pytest.raises(BadInput, match="no"):
        helper.call("refuse", "no")
    assert helper.said == ["made"]


def test_a_helper_that_is_killed_with_its_server_is_made_anew(helper):
    pid, server = helper.call("pids")
    os.kill(server, signal.SIGKILL)
    os.kill(pid, signal.SIGKILL)
    assert helper.call("count") == 1 and helper.said == ["made"] * 2


def test_a_helper_that_is_killed_in_the_middle_of_its_answer_is_asked_again(helper, tmp_path):
    assert helper.call("die_while_answering", tmp_path / "mark") == "whole" and helper.said == ["made"] * 2


def test_a_script_may_have_a_path_object_in_its_sys_path():
    script = (
        "import sys, pathlib; sys.path.append(pathlib.Path('lib'))\n"
        "from fedledger.network.forkserver import fork; print(fork(id).join())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "0\n"


def test_a_call_that_always_kills_is_given_up(helper):
    with pytest.raises(FedledgerError, match="keeps dying, with code -9"):
        helper.call("die")
    assert len(helper.said) == MAX_DEATHS


def test_a_child_has_the_folder_and_environment_of_now_and_not_the_servers(helper, tmp_path, monkeypatch):
    helper.call("count")
    helper.close()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NEW", "yes")
    assert helper.call("surroundings") == (str(tmp_path.resolve()), "yes")


def test_the_command_runs_a_federation_without_importing_torch(tmp_path):
    script = (
        "import sys, atexit; from fedledger.cli.main import main\n"
        "atexit.register(lambda: print({'torch', 'pandas', 'web3'} & set(sys.modules))); main()"
    )
    words = "run", "--json", "--home", tmp_path / "run", "--set", "training.rounds=1"
    done = subprocess.run([sys.executable, "-c", script, *words], capture_output=True, text=True)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "set()"), done.stderr
