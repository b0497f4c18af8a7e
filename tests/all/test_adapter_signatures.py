"""No public signature that an adapter had in release 0.1.0 is narrowed."""

from signatures import narrowed, released


def test_no_signature_of_an_adapter_is_narrowed():
    stored = released("adapters")
    assert sum(kind == "module" for kind, *_ in stored.values()) == 11
    assert narrowed(stored) == []
