import os
import random
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter, ValidationError

from fedledger.common.cid import Cid, cid_of, from_bytes, to_bytes
from fedledger.network.programs import kubo
from fedledger.storage.local import local_kubo

EMPTY = "bafkreihdwdcefgh4dqkjv67uzcmw7ojee6xedzdetojuzjevtenxquvyku"
CID = TypeAdapter(Cid)


@given(st.binary(min_size=36, max_size=36))
def test_any_36_bytes_round_trip(raw):
    assert to_bytes(CID.validate_python(from_bytes(raw))) == raw


@pytest.mark.parametrize(
    "text", ["", EMPTY[:-1], EMPTY + "a", EMPTY + "\n", EMPTY.upper(), EMPTY[:-1] + "v", "Qm" + "a" * 44]
)
def test_only_the_canonical_spelling_is_a_cid(text):
    with pytest.raises(ValueError, match="not a CID"):
        to_bytes(text)
    with pytest.raises(ValidationError):
        CID.validate_python(text)


def test_other_lengths_are_refused():
    with pytest.raises(ValueError, match="36 bytes"):
        from_bytes(bytes(34))


def test_the_empty_file_has_its_well_known_cid():
    assert cid_of(b"") == EMPTY


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cid")
    with local_kubo(kubo(), folder / "ipfs", folder / "log"):
        yield folder / "ipfs"


@pytest.mark.parametrize(
    ("size", "chunk"),
    [(size, 2) for size in (1, 2, 3, 348, 349, 351, 2 * 174**2, 2 * 174**2 + 1, 2 * 174**2 + 700)]
    + [(2**20, 2**20), (2**20 + 1, 2**20), (5 * 2**20, 2**20)],
)
def test_the_cid_is_kubos(repository, size, chunk):
    data = random.Random(size).randbytes(size)
    command = [kubo(), "add", "-Q", "--only-hash", "--cid-version=1", "--raw-leaves", f"--chunker=size-{chunk}"]
    answer = subprocess.check_output(command, input=data, env=os.environ | {"IPFS_PATH": str(repository)})
    assert cid_of(data, chunk) == answer.decode().strip()
