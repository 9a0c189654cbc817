"""Nothing is shown or changed without the token, or at another site's bidding."""

import pytest

from dalsegno import Review, Runs, ValidationError
from dalsegno.dashboard import create_app

PATHS = ["/", "/runs", "/reviews", "/run?id=r", "/metrics", "/static/style.css", "/nowhere"]
CANCEL = {"url": "/run?id=r", "data": {"action": "cancel"}}


@pytest.fixture(autouse=True)
def _waiting(play):
    play("A private draft.", review=Review())


@pytest.mark.parametrize("path", PATHS)
def test_nothing_is_shown_without_the_token(stranger, path):
    response = stranger.get(path)
    assert response.status_code == 401
    assert "private" not in response.text


@pytest.mark.parametrize(
    "guess",
    [
        {"params": {"token": "a-token-for-these-test"}},
        {"params": {"token": "é"}},
        {"params": {"token": ""}},
        {"headers": {"authorization": "Bearer wrong"}},
        {"headers": {"cookie": "dalsegno-8347=wrong"}},
    ],
)
def test_a_wrong_token_is_refused(stranger, guess):
    assert stranger.get("/", **guess).status_code == 401


def test_the_link_trades_the_token_for_a_cookie(stranger, token):
    response = stranger.get(f"/run?id=r&token={token}", follow_redirects=False)
    assert response.headers["location"] == "/run?id=r"
    assert "httponly" in response.headers["set-cookie"].lower()
    page = stranger.get("/run?id=r")
    assert "A private draft." in page.text
    assert token not in f"{response.headers} {page.headers} {page.text}"


def test_signing_in_never_leads_to_another_site(stranger, token):
    response = stranger.get(f"http://127.0.0.1:8347//example.invalid?token={token}", follow_redirects=False)
    assert response.headers["location"] == "/example.invalid"


@pytest.mark.parametrize(
    "host", ["example.invalid", "127.0.0.1.example.invalid", "localhost:1@example.invalid"]
)
def test_a_foreign_host_is_refused_even_with_the_token(stranger, token, host):
    assert stranger.get("/", headers={"host": host, "authorization": f"Bearer {token}"}).status_code == 403


def test_a_tunnel_from_another_port_works(stranger, token):
    assert stranger.get(f"http://localhost:9000/?token={token}").status_code == 200


@pytest.mark.parametrize("origin", ["http://example.invalid", "http://127.0.0.1:8348", "null", None])
def test_a_post_from_elsewhere_changes_nothing(browser, origin):
    del browser.headers["origin"]
    assert browser.post(**CANCEL, headers={"origin": origin} if origin else {}).status_code == 403
    assert Runs().get("r").status == "waiting"


def test_a_post_needs_the_token(stranger, token):
    assert stranger.post(**CANCEL, headers={"origin": "http://127.0.0.1:8347"}).status_code == 401
    assert Runs().get("r").status == "waiting"
    stranger.post(**CANCEL, headers={"authorization": f"Bearer {token}"})
    assert Runs().get("r").exit_reason == "user_exit_early"


def test_a_get_changes_nothing(browser):
    assert browser.get("/run?id=r&action=cancel").status_code == 200
    assert Runs().get("r").status == "waiting"


@pytest.mark.parametrize("path", PATHS)
def test_every_answer_carries_the_policy(browser, stranger, path):
    for headers in browser.get(path).headers, stranger.get(path).headers:
        assert "default-src 'none'" in headers["content-security-policy"]
        assert "unsafe" not in headers["content-security-policy"]
        assert headers["cache-control"] == "no-store"


@pytest.mark.parametrize("weak", ["", "short", "long enough, but with spaces"])
def test_a_weak_token_is_refused(weak):
    with pytest.raises(ValidationError, match="16 or more"):
        create_app(Runs(), token=weak)
