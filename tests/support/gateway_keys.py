"""CURVE key files for the gateway tests."""

from tasktap.net import curve_keys


def write_test_keys(directory):
    """Write key pairs for "gateway", "alice" and "unauthorized", and return `directory`.

    Only alice's public key is in the subdirectory `allowed`.
    """
    for name in ("gateway", "alice", "unauthorized"):
        curve_keys.generate_key_files(directory / name)
    (directory / "allowed").mkdir()
    (directory / "alice.key").rename(directory / "allowed" / "alice.key")
    return directory
