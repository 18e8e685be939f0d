import pyrage
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedledger.common.errors import BadInput
from fedledger.common.files import Unreadable
from fedledger.storage.sealing import new_key, recipient_of, seal, unseal

KEY = new_key()
SEALED = seal(b"an update", recipient_of(KEY))


@given(st.binary(), st.sampled_from([1, 2**16]))
def test_what_is_sealed_opens(data, repeats):
    assert unseal(seal(data * repeats, recipient_of(KEY)), KEY) == data * repeats


def test_only_the_reader_can_read():
    assert b"an update" not in SEALED
    with pytest.raises(Unreadable):
        unseal(SEALED, new_key())


def test_no_byte_can_be_changed_cut_or_added():
    changed = [SEALED[:at] + bytes([SEALED[at] ^ 1]) + SEALED[at + 1 :] for at in range(len(SEALED))]
    for data in [*changed, *(SEALED[:at] for at in range(len(SEALED))), SEALED + b"\0"]:
        with pytest.raises(Unreadable):
            unseal(data, KEY)


@given(st.sampled_from([b"", b"age-encryption.org/v1\n", b"age-encryption.org/v1\n-> X25519 "]), st.binary())
def test_garbage_is_unreadable(start, garbage):
    with pytest.raises(Unreadable):
        unseal(start + garbage + SEALED[SEALED.index(b"\n--- ") :], KEY)


def test_a_header_with_thousands_of_stanzas_is_not_parsed():
    readers = [pyrage.x25519.Recipient.from_str(recipient_of(KEY))] * 2000
    with pytest.raises(Unreadable, match="too long"):
        unseal(pyrage.encrypt(b"an update", readers), KEY)


def test_a_passphrase_is_never_tried():
    """This work factor would need a terabyte."""
    header = b"age-encryption.org/v1\n-> scrypt %s 30\n%s\n--- %s\n" % (b"A" * 22, b"A" * 43, b"A" * 43)
    with pytest.raises(Unreadable, match="No matching keys"):
        unseal(header + bytes(32), KEY)


def test_a_bad_key_is_bad_input_and_is_not_shown():
    with pytest.raises(BadInput) as error:
        unseal(SEALED, KEY[:-1])
    assert KEY[20:-1] not in str(error.value)
    with pytest.raises(BadInput, match="age1"):
        seal(b"", KEY)
