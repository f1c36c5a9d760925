from hypothesis import given
from hypothesis import strategies as st
from ponder_sdk import wire

from millpond_platform.contracts.canonical import canonical_hash, canonical_json

SAFE = 2**53 - 1
KEYS = st.text(max_size=4) | st.integers(0, 2**33).map(str)
SCALARS = st.none() | st.booleans() | st.integers(-SAFE, SAFE) | st.floats(-SAFE, SAFE) | st.text()
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner))


def test_keys_and_numbers_are_spelt_as_in_javascript():
    value = {"b": [16.0, 5e-05, 1e-07, -0.0], "10": "é", "9": "\ud800", "A": None}
    assert (
        canonical_json(value).decode()
        == '{"9":"\\ud800","10":"é","A":null,"b":[16,0.00005,1e-7,0]}'
    )


@given(VALUES)
def test_hashes_agree_with_the_protocols_own_client(value):
    assert canonical_hash(value) == wire.canonical_sha256(value)
