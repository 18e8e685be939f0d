from contextlib import suppress

import eth_abi
import pytest
from eth_utils import abi_to_signature, get_abi_input_types, keccak, to_checksum_address
from hypothesis import given
from hypothesis import strategies as st

from fedledger.ledger import abi
from fedledger.ledger.words import checksummed, tuple_of

ENTRIES = [entry for entry in abi._COMPILED["abi"] if entry.get("inputs")]
addresses = st.binary(min_size=20, max_size=20).map(to_checksum_address)


def values(field):
    kind = field["type"]
    if kind.endswith("[]"):
        return st.lists(values(field | {"type": kind[:-2]}), max_size=3).map(tuple)
    if kind == "tuple":
        return st.tuples(*map(values, field["components"]))
    if "int" in kind:
        bits = int(kind.partition("int")[2])
        return st.integers(0, 2**bits - 1) if kind[0] == "u" else st.integers(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    word = st.binary(min_size=32, max_size=32)
    return {"address": addresses, "bool": st.booleans(), "bytes": st.binary(), "bytes32": word, "string": st.text()}[
        kind
    ]


cases = st.tuples(*(st.tuples(*map(values, entry["inputs"])) for entry in ENTRIES))


@given(cases)
def test_every_call_event_and_error_is_encoded_as_eth_abi_does_it(arguments):
    for entry, given_values in zip(ENTRIES, arguments, strict=True):
        layout, data = tuple_of(entry["inputs"]), eth_abi.encode(get_abi_input_types(entry), given_values)
        assert layout.write(given_values) == data and layout.read(data, 0) == given_values
        with pytest.raises(ValueError):
            layout.read(data[:-32], 0)
        if entry["type"] == "event":
            assert abi.topic(entry["name"]) == "0x" + keccak(text=abi_to_signature(entry)).hex()


@given(st.lists(st.sampled_from([0, 1, 32, 64, 96, 160, 2**32, 2**256 - 1]), max_size=12))
def test_wrong_lengths_and_offsets_raise_nothing_but_a_value_error(numbers):
    data = b"".join(number.to_bytes(32) for number in numbers)
    for layout in (tuple_of(entry["inputs"]) for entry in ENTRIES):
        with suppress(ValueError):
            read = layout.read(data, 0)
            assert layout.read(layout.write(read), 0) == read


@given(addresses)
def test_an_address_gets_its_capitals(address):
    assert checksummed(address.lower()) == checksummed(address[2:].upper()) == address


@pytest.mark.parametrize(
    ("kind", "value"),
    [("uint32", 2**32), ("uint32", -1), ("uint32", 1.0), ("int64", 2**63), ("address", "0x12"), ("bytes32", b"x")],
)
def test_a_value_that_does_not_fit_is_refused(kind, value):
    with pytest.raises(ValueError):
        tuple_of([{"type": kind}]).write([value])
