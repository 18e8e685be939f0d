"""Fetching the outside programs, and using the user's own instead."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from fedledger.common.errors import BadInput, FedledgerError
from fedledger.network import programs

SETTINGS = pytest.mark.parametrize(
    ("setting", "find"), [("FEDLEDGER_ANVIL", programs.anvil), ("FEDLEDGER_KUBO", programs.kubo)]
)


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    monkeypatch.delenv("FEDLEDGER_ANVIL", raising=False)
    monkeypatch.delenv("FEDLEDGER_KUBO", raising=False)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(programs, "user_cache_path", lambda name: tmp_path / name)
    return tmp_path / "fedledger"


def install(folder):
    (folder / "downloads").mkdir()
    (folder / "tool").write_text("whole")


def fetch(how=install):
    return programs._cached("tool", "1.0", "tool", how)


@pytest.mark.parametrize(
    ("find", "version"),
    [
        (programs.anvil, programs.FOUNDRY_VERSION),
        (programs.kubo, programs.KUBO_VERSION),
        (programs.node, programs.NODE_VERSION),
    ],
)
def test_each_program_runs_at_its_pinned_version(find, version):
    assert version in subprocess.check_output([find(), "--version"], text=True)


def test_a_cached_program_is_found_in_silence_without_the_fetching_libraries():
    programs.anvil(), programs.kubo()
    script = (
        "import sys; from fedledger.network.programs import anvil, kubo; anvil(); kubo();"
        "print({'rattler', 'rich', 'filelock', 'asyncio'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("set()\n", "")


@SETTINGS
def test_a_setting_replaces_the_fetch(setting, find, tmp_path, monkeypatch, empty_cache):
    (tmp_path / "own").touch(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(setting, "./own")
    assert find() == tmp_path / "own"
    assert not empty_cache.exists()


@SETTINGS
@pytest.mark.parametrize("name", ["missing", "plain", "."])
def test_a_setting_that_names_no_executable_is_bad_input(setting, find, name, tmp_path, monkeypatch):
    (tmp_path / "plain").touch(0o644)
    monkeypatch.setenv(setting, str(tmp_path / name))
    with pytest.raises(BadInput, match=f"{setting} .* not an executable"):
        find()


@SETTINGS
def test_a_failure_names_its_cause_and_the_setting(setting, find, empty_cache):
    empty_cache.touch()
    with pytest.raises(FedledgerError, match=f"(?s)could not fetch .*Not a directory.*set {setting}"):
        find()


def test_a_failure_of_npm_is_passed_on(tmp_path, monkeypatch, empty_cache):
    node = tmp_path / "node"
    node.write_text("#!/bin/sh\necho no route to the registry\nexit 1\n")
    node.chmod(0o755)
    monkeypatch.setattr(programs, "node", lambda: node)
    with pytest.raises(FedledgerError, match=r"(?s)no route to the registry.*FEDLEDGER_ANVIL"):
        programs.anvil()


def test_an_unknown_processor_is_named(monkeypatch):
    monkeypatch.setattr(programs.platform, "machine", lambda: "riscv64")
    with pytest.raises(FedledgerError, match=r"(?s)riscv64.*FEDLEDGER_ANVIL"):
        programs.anvil()


def test_progress_goes_to_stderr_alone(empty_cache, capfd):
    fetch()
    out, err = capfd.readouterr()
    assert out == ""
    assert "Fetching tool 1.0" in err


def test_an_interrupted_fetch_starts_again(empty_cache):
    def interrupted(folder):
        (folder / "downloads").mkdir()
        (folder / "tool").write_text("half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fetch(interrupted)
    assert fetch().read_text() == "whole"


def test_a_deleted_program_is_fetched_again(empty_cache):
    fetch().unlink()
    assert fetch().read_text() == "whole"


def test_runs_that_start_together_fetch_once(empty_cache):
    all_found_it_missing, installed = threading.Barrier(3, timeout=30), []

    def counted(folder):
        installed.append(folder)
        install(folder)

    def run(_):
        return programs._cached("tool", "1.0", "tool", counted, first=all_found_it_missing.wait).read_text()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, range(3))) == ["whole"] * 3
    assert len(installed) == 1
