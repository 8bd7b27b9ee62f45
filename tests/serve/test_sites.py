"""Which web pages and host names may use a server. Only headers are foreign, never a socket."""

import pytest

from .servers import TEXT, ledger_engine, served

APP, OTHER = "https://app.example", "https://other.example"


def status(server, **headers):
    return server.http.post(
        TEXT, json={"prompt": [5], "max_tokens": 1}, headers=headers
    ).status_code


def preflight(server, origin):
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-any"}
    return server.http.options(TEXT, headers={"Origin": origin, **asks})


def test_a_default_server_is_closed_to_web_pages():
    with served(ledger_engine()) as server:
        for origin in (APP, "null", "http://localhost:1", f"{server.url}.app.example", ""):
            assert status(server, Origin=origin) == preflight(server, origin).status_code == 403
        for host in (
            "app.example",
            "localhost.app.example:80",
            "127.0.0.1.app.example",
            "[::2]",
            "",
        ):
            assert status(server, Host=host) == 403
            assert status(server, Host=host, Origin=f"http://{host}") == 403
            response = server.http.get("/v1/models", headers={"Host": host})
            assert "--allow-host" in response.json()["error"]["message"]
        assert server.executor.computed == 0
        for host in ("localhost", "LocalHost:8000", "127.0.0.1:1", "[::1]", "[::1]:8000"):
            assert status(server, Host=host) == 200
        assert status(server, Origin=server.url) == 200


def test_an_allowed_origin_gets_cors_even_on_errors():
    with served(
        ledger_engine(), allowed_origins=["https://App.example:443/"], api_key="k"
    ) as server:
        assert preflight(server, APP).headers["Access-Control-Allow-Headers"] == "x-any"
        for key, expected in (("k", 200), ("wrong", 401)):
            headers = {"Origin": APP, "Authorization": f"Bearer {key}"}
            response = server.http.get("/v1/models", headers=headers)
            assert response.status_code == expected
            assert response.headers["Access-Control-Allow-Origin"] == APP
        assert preflight(server, OTHER).status_code == 403


@pytest.mark.parametrize(
    ("settings", "host", "page", "rebound"),
    [
        ({"allowed_hosts": ["LLM.example"]}, 200, 403, 200),
        ({"allowed_hosts": ["other.example"], "address": "0.0.0.0"}, 403, 403, 403),
        ({"allowed_hosts": ["*"], "allowed_origins": ["*"]}, 200, 200, 200),
        ({"address": "0.0.0.0"}, 200, 403, 403),
        ({"api_key": "k"}, 200, 200, 200),
    ],
    ids=str,
)
def test_what_each_setting_lets_in(settings, host, page, rebound):
    with served(ledger_engine(), **settings) as server:
        server.http.headers["Authorization"] = "Bearer k"
        assert status(server, Host="llm.example:8000") == host
        assert status(server, Origin=APP) == page
        assert status(server, Host="llm.example", Origin="http://llm.example") == rebound
