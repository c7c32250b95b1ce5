"""Passwords, tokens, creds files and TLS, against a server that requires them."""

import base64
import json
import os
import time
from pathlib import Path

import nkeys
import pytest
import trustme

import tasktap

from support.cli_processes import list_session_pids, run_tasktap, start_supervisor, wait_until
from support.fleet import FleetEventCollector, NatsServerProcess, require_server_version

SECRET = "correct-horse-battery"


def assert_events_arrive(url, run_directory, login, *options, **environment):
    """Assert that a run's events reach a reader, and that no output or command line contains `SECRET`."""
    with tasktap.subscribe(url, login=login, timeout=30) as subscription:
        with start_supervisor(
            run_directory, "synthetic:rate=100", "--nats", url, *options, env=os.environ | environment
        ) as supervisor:
            collector = FleetEventCollector()
            collector.read_until(subscription, lambda: collector.summaries and collector.digests)
            outputs = [run_tasktap("status", "--json", "--dir", run_directory).stdout, repr(login)]
            outputs += (Path(f"/proc/{pid}/cmdline").read_text() for pid in list_session_pids(supervisor))
            supervisor.terminate()
            outputs += [
                supervisor.stderr.read(),
                repr(collector.read_until_runs_end(subscription).digests.popitem()[1].other_events),
            ]
    assert SECRET not in "".join(outputs)


def get_login_error(url, **login):
    """Return the error of a subscription that must fail."""
    with (
        pytest.raises(tasktap.TasktapError) as error_info,
        tasktap.subscribe(url, login=tasktap.Login(**login), timeout=5),
    ):
        pass
    assert SECRET not in str(error_info.value)
    return str(error_info.value)


def test_password_from_environment_logs_in_and_wrong_one_is_reported(tmp_path, run_directory):
    with NatsServerProcess(tmp_path, f'authorization {{ user: u, password: "{SECRET}" }}') as server:
        login = tasktap.Login(user="u", password=SECRET)
        assert_events_arrive(
            server.url, run_directory, login, TASKTAP_NATS_USER="u", TASKTAP_NATS_PASSWORD=SECRET
        )
        assert "Authorization Violation" in get_login_error(server.url, user="other", password=SECRET)
        wrong_environment = os.environ | {"TASKTAP_NATS_TOKEN": SECRET}
        with start_supervisor(run_directory, "--nats", server.url, env=wrong_environment) as supervisor:
            assert (
                "Authorization Violation" in wait_until(lambda: tasktap.status(run_directory).bridge).detail
            )
            supervisor.terminate()
            stderr = supervisor.stderr.read()
            assert "Authorization Violation" in stderr
            assert SECRET not in stderr


def test_tls_client_certificate_and_token_from_config_log_in(tmp_path, run_directory):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    trustme.CA().cert_pem.write_to_path(tmp_path / "other-ca.pem")
    for name in ("server", "client"):
        certificate = authority.issue_cert("127.0.0.1")
        certificate.cert_chain_pems[0].write_to_path(tmp_path / f"{name}.pem")
        certificate.private_key_pem.write_to_path(tmp_path / f"{name}.key")
    files = {"ca": "ca.pem", "cert": "client.pem", "key": "client.key"}
    lines = (f'{key} = "{value}"' for key, value in (files | {"token": SECRET}).items())
    config = tmp_path / "host.toml"
    config.write_text("\n".join(["[nats_login]", *lines]))
    login = {key: str(tmp_path / name) for key, name in files.items()} | {"token": SECRET}
    tls = (
        f'cert_file: "{tmp_path}/server.pem", key_file: "{tmp_path}/server.key", ca_file: "{tmp_path}/ca.pem"'
    )
    with NatsServerProcess(
        tmp_path, f'tls {{ {tls}, verify: true }}\nauthorization {{ token: "{SECRET}" }}'
    ) as server:
        url = server.url.replace("nats:", "tls:")
        assert_events_arrive(url, run_directory, tasktap.Login(**login), "--config", config)
        wait_until(
            lambda: (
                "live  0 hosts" in run_tasktap("top", "--nats", url, "--config", config, "--seconds=2").stdout
            )
        )
        assert "TLS failed" in get_login_error(url, **login | {"ca": str(tmp_path / "other-ca.pem")})
        # Without a client certificate, the disconnect can arrive before the server's TLS alert.
        assert "cannot read the fleet" in get_login_error(url, ca=login["ca"], token=SECRET)


def test_server_with_handshake_first_needs_no_option(tmp_path, run_directory):
    require_server_version(2, 10, 4)
    authority = trustme.CA()
    ca_path = tmp_path / "ca.pem"
    authority.cert_pem.write_to_path(ca_path)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    files = f'cert_file: "{tmp_path}/server.pem", key_file: "{tmp_path}/server.pem"'
    login = tasktap.Login(ca=str(ca_path))
    with NatsServerProcess(tmp_path, f"tls {{ {files} }}") as server:
        url = server.url.replace("nats:", "tls:")
        with tasktap.subscribe(url, login=login, timeout=30) as events:
            server.config = f"tls {{ {files}, handshake_first: true }}"
            server.restart()
            assert_events_arrive(url, run_directory, login, TASKTAP_NATS_CA=str(ca_path))
            assert FleetEventCollector().read_until_runs_end(events).summaries
        assert "use a tls:// URL" in get_login_error(server.url)


def test_tls_url_never_falls_back_to_plain_text(nats_server):
    assert "does not offer TLS" in get_login_error(nats_server.url.replace("nats:", "tls:"), token=SECRET)


def test_creds_file_with_crlf_logs_in(tmp_path, run_directory):
    def make_key_pair(prefix):
        return nkeys.from_seed(nkeys.encode_seed(os.urandom(32), prefix))

    def make_jwt(subject, issuer, **claims):
        body = {
            "iat": int(time.time()),
            "iss": issuer.public_key.decode(),
            "sub": subject.public_key.decode(),
        }
        parts = {"typ": "JWT", "alg": "ed25519-nkey"}, body | {"nats": claims | {"version": 2}}
        signed = b".".join(base64.urlsafe_b64encode(json.dumps(part).encode()).rstrip(b"=") for part in parts)
        return (signed + b"." + base64.urlsafe_b64encode(issuer.sign(signed)).rstrip(b"=")).decode()

    operator = make_key_pair(nkeys.PREFIX_BYTE_OPERATOR)
    user = make_key_pair(nkeys.PREFIX_BYTE_USER)
    system = make_key_pair(nkeys.PREFIX_BYTE_ACCOUNT)
    account = make_key_pair(nkeys.PREFIX_BYTE_ACCOUNT)
    unlimited = dict.fromkeys(["subs", "data", "payload"], -1)
    limits = unlimited | dict.fromkeys(["conn", "mem_storage", "disk_storage", "streams", "consumer"], -1)
    accounts = {
        system.public_key.decode(): make_jwt(system, operator, type="account"),
        account.public_key.decode(): make_jwt(account, operator, type="account", limits=limits),
    }
    config = f"""operator: "{make_jwt(operator, operator, type="operator")}"
        system_account: {system.public_key.decode()}
        resolver: MEMORY
        resolver_preload: {json.dumps(accounts)}"""
    sections = {
        "NATS USER JWT": make_jwt(user, account, type="user", **unlimited),
        "USER NKEY SEED": user.seed.decode(),
    }
    text = "".join(
        f"-----BEGIN {name}-----\n{body}\n------END {name}------\n\n" for name, body in sections.items()
    )
    creds = tmp_path / "user.creds"
    creds.write_text(text, newline="\r\n")
    with NatsServerProcess(tmp_path, config) as server:
        assert_events_arrive(
            server.url, run_directory, tasktap.Login(creds=str(creds)), TASKTAP_NATS_CREDS=str(creds)
        )


@pytest.mark.parametrize(
    ("url", "login", "expected_message"),
    [
        (f"nats://u:{SECRET}@127.0.0.1:1", {}, "cannot hold credentials"),
        ("nats://127.0.0.1:1", {"password": SECRET}, "both a user and a password"),
        ("nats://127.0.0.1:1", {"creds": SECRET}, "cannot read the NATS creds file"),
        ("nats://127.0.0.1:1", {"creds": __file__}, "not a NATS creds file"),
        ("nats://127.0.0.1:1", {"ca": __file__}, "no PEM certificate"),
    ],
)
def test_invalid_login_is_rejected_before_run_starts(url, login, expected_message, run_directory):
    assert expected_message in get_login_error(url, **login)
    environment = os.environ | {f"TASKTAP_NATS_{key.upper()}": value for key, value in login.items()}
    result = run_tasktap("run", "--nats", url, "--dir", run_directory, env=environment)
    assert result.returncode == 1
    assert expected_message in result.stderr
    assert SECRET not in result.stderr
