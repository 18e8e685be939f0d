"""Waiting for an outside program."""

import pytest

from fedledger.common.child import Stopped, tethered


def test_a_program_that_ends_just_after_it_was_asked_is_ready(tmp_path):
    with tethered("it", ["sleep", "0.2"], tmp_path / "log") as child:

        def ended():
            code = child.process.poll()
            child.process.wait()
            return code

        assert child.wait_for(ended) == 0


def test_a_program_that_ends_without_being_ready_gives_its_last_words(tmp_path):
    with tethered("it", ["echo", "farewell"], tmp_path / "log") as child, pytest.raises(Stopped, match="farewell"):
        child.wait_for(lambda: None)
