"""What `rooftop serve` refuses before it listens. tests/serve has the rest."""

import socket

import pytest

from rooftop import serve


@pytest.mark.parametrize("key", ["", "two words", "clé"])
def test_a_key_that_no_client_could_send(rooftop, saved_llama, key):
    status, _, err = rooftop("serve", saved_llama, "--api-key", key)
    assert (status, err.startswith("rooftop: --api-key must be")) == (1, True)


def test_an_empty_key_in_the_environment_is_no_key_to_serve_with(rooftop, monkeypatch):
    monkeypatch.setenv("ROOFTOP_API_KEY", "")
    status, _, err = rooftop("serve", "./absent", "--port", 0)
    assert (status, "ROOFTOP_API_KEY" in err) == (1, True)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("--allow-origin", "app.example"),
        ("--allow-origin", "https://app.example/chat"),
        ("--allow-host", "llm.example:8000"),
        ("--allow-host", ""),
    ],
)
def test_a_site_that_could_never_match(rooftop, option, value):
    status, _, err = rooftop("serve", "./absent", option, value)
    assert (status, err.startswith(f"rooftop: {option} must be")) == (1, True)


def test_a_taken_port_is_named_before_the_model_is_looked_for(rooftop):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        status, _, err = rooftop("serve", "./absent", "--port", port)
    assert (status, f"cannot listen on 127.0.0.1 port {port}" in err) == (1, True)


def test_the_model_is_named_once(rooftop):
    for arguments in ((), ("a", "--model", "b")):
        status, _, err = rooftop("serve", *arguments)
        assert (status, "give it once" in err) == (2, True)


def test_the_options_have_vllms_names_too(rooftop, monkeypatch):
    def refuse(model, **options):
        raise ValueError(f"{model} {options['max_context']} {options['max_sequences']}")

    monkeypatch.setattr("rooftop.cli.serve.open_engine", refuse)
    options = "--model", "m", "--max-model-len", 64, "--max-num-seqs", 3, "--port", 0
    assert "m 64 3" in rooftop("serve", *options)[2]


def test_a_missing_extra_is_named(rooftop, saved_llama, monkeypatch):
    monkeypatch.setattr(serve, "EXTRA", ("no_such_package",))
    assert "pip install 'rooftop[serve]'" in rooftop("serve", saved_llama)[2]


def test_a_model_without_a_tokenizer(rooftop, folder):
    (folder / "tokenizer.json").unlink()
    status, _, err = rooftop("serve", folder, "--port", 0, "--device", "cpu")
    assert (status, "has no tokenizer files" in err) == (1, True)
