"""Loading of CURVE key files."""

import pytest
import zmq

import tasktap
from tasktap.net import curve_keys

from support.gateway_keys import write_test_keys


@pytest.fixture
def key_directory(tmp_path):
    return write_test_keys(tmp_path / "keys")


@pytest.mark.parametrize(
    ("corrupt_file", "cause"),
    [
        (lambda text, public, secret: b"", "not a key file"),
        (lambda text, public, secret: text.replace(b"=", b":"), "not a key file"),
        (lambda text, public, secret: text.replace(secret, secret[:-1]), "not a key file"),
        (lambda text, public, secret: text.replace(secret, b"~" + secret[1:]), "not a key file"),
        (lambda text, public, secret: text.replace(public, zmq.curve_keypair()[0]), "not a pair"),
    ],
)
def test_load_key_pair_with_corrupt_file_reports_path_and_cause(key_directory, corrupt_file, cause):
    path = key_directory / "alice.key_secret"
    path.write_bytes(corrupt_file(path.read_bytes(), *curve_keys.load_key_pair(path)))
    with pytest.raises(tasktap.TasktapError, match=f"{path}.*{cause}"):
        curve_keys.load_key_pair(path)


def test_load_key_pair_accepts_windows_encoding(key_directory):
    path = key_directory / "alice.key_secret"
    key_pair = curve_keys.load_key_pair(path)
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert curve_keys.load_key_pair(path) == key_pair
