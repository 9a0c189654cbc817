"""Nothing is shown or changed without the token, or at another site's bidding."""

import re

import pytest
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient

from dalsegno import Review, Runs, ValidationError
from dalsegno.dashboard import create_app

PATHS = ["/", "/runs", "/reviews", "/run?id=r", "/metrics", "/static/style.css", "/nowhere"]
CANCEL = {"url": "/run?id=r", "data": {"action": "cancel"}}
NAVIGATING = {"headers": {"sec-fetch-mode": "navigate"}, "follow_redirects": False}
SCRAPER = "a-token-for-the-scraper"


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
        {"headers": {"cookie": "dalsegno-session-8347=wrong"}},
    ],
)
def test_a_wrong_token_is_refused(stranger, guess):
    assert stranger.get("/", **guess).status_code == 401


def test_the_link_trades_the_token_for_a_cookie(stranger, token):
    response = stranger.get(f"/run?id=r&token={token}", **NAVIGATING)
    assert re.fullmatch(r"/\w{24}/run\?id=r", response.headers["location"])
    assert "httponly" in response.headers["set-cookie"].lower()
    page = stranger.get(response.headers["location"])
    assert "A private draft." in page.text
    assert token not in f"{response.headers} {page.headers} {page.text}"


@pytest.mark.parametrize(
    "client", [{"sec-fetch-mode": "navigate"}, {"accept": "text/html,application/xhtml+xml"}, {}]
)
def test_another_local_server_is_not_sent_the_cookie(stranger, token, client):
    page = stranger.get(f"/?token={token}", headers=client)
    assert "cookie" in stranger.build_request("GET", page.url).headers
    for path in PATHS:
        assert "cookie" not in stranger.build_request("GET", f"http://127.0.0.1:9000{path}").headers


def test_a_browser_stays_under_the_path_of_its_cookie(stranger, token, play):
    play(' href="/stored"', run_id="other")
    root = stranger.get(f"/?token={token}", **NAVIGATING).headers["location"].removesuffix("/")
    for path in "/", "/runs", "/runs/resume", "/reviews", "/run?id=r", "/nowhere", "/run?id=other":
        page = stranger.get(root + path).text
        assert {link[: len(root)] for link in re.findall(r'="(/[^"]*)"', page)} == {root}
    assert "href=&#34;/stored" in page
    form = {"data": {"action": "cancel"}, "headers": {"origin": "http://127.0.0.1:8347"}}
    assert stranger.post(f"{root}/run?id=r", **form).url.path == f"{root}/run"
    assert Runs().get("r").exit_reason == "user_exit_early"


def test_the_path_of_the_cookie_is_no_key_and_is_not_given_away(stranger, token):
    root = stranger.get(f"/?token={token}", **NAVIGATING).headers["location"]
    stranger.cookies.clear()
    assert stranger.get(root).status_code == 401
    for answer in stranger.get("/", **NAVIGATING), stranger.get("/static/root.js"):
        assert root.strip("/") not in f"{answer.headers} {answer.text}"


def test_the_link_serves_a_client_that_keeps_no_cookies_and_follows_no_redirects(stranger, token):
    page = stranger.get(f"/run?id=r&token={token}", headers={"accept": "text/html"}, follow_redirects=False)
    assert "A private draft." in page.text
    assert token not in f"{page.headers} {page.text}"
    assert stranger.get("/runs").status_code == 200
    stranger.cookies.clear()
    assert stranger.post(f"/run?id=r&token={token}", data=CANCEL["data"]).is_success
    assert Runs().get("r").exit_reason == "user_exit_early"


@pytest.mark.parametrize("foreign", [{"host": "example.invalid"}, {"origin": "http://example.invalid"}])
def test_the_link_gives_another_site_neither_page_nor_cookie(stranger, token, foreign):
    response = stranger.get(f"/?token={token}", headers=foreign)
    assert (response.status_code, response.headers.get("set-cookie")) == (403, None)


def test_the_metrics_token_reads_the_metrics_and_nothing_else(token):
    app, origin = create_app(Runs(), token=token, metrics_token=SCRAPER), "http://127.0.0.1:8347"
    scraper = TestClient(app, base_url=origin, headers={"authorization": f"Bearer {SCRAPER}"})
    assert [path for path in PATHS if scraper.get(path).status_code != 401] == ["/metrics"]
    assert scraper.get(f"/?token={SCRAPER}").status_code == 401
    assert scraper.post(**CANCEL, headers={"origin": origin}).status_code == 401
    assert (Runs().get("r").status, dict(scraper.cookies)) == ("waiting", {})
    for either in SCRAPER, token:
        assert "dalsegno_runs" in scraper.get("/metrics", headers={"authorization": f"Bearer {either}"}).text


def test_the_metrics_token_must_be_another_than_the_main_one(token):
    with pytest.raises(ValidationError, match="Give another"):
        create_app(Runs(), token=token, metrics_token=token)


def test_signing_in_never_leads_to_another_site(stranger, token):
    response = stranger.get(f"http://127.0.0.1:8347//example.invalid?token={token}", **NAVIGATING)
    assert re.fullmatch(r"/\w{24}//example.invalid", response.headers["location"])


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
def test_a_weak_token_is_refused(weak, token):
    with pytest.raises(ValidationError, match="16 or more"):
        create_app(Runs(), token=weak)
    with pytest.raises(ValidationError, match="metrics token is too weak"):
        create_app(Runs(), token=token, metrics_token=weak)


def test_the_application_can_be_mounted_under_a_path(token):
    outer = Starlette(routes=[Mount("/ops", create_app(Runs(), token=token))])
    client = TestClient(outer, base_url="http://127.0.0.1:8347")

    assert client.get("/ops/metrics", headers={"authorization": f"Bearer {token}"}).status_code == 200
    assert (
        "A private draft." in client.get(f"/ops/run?id=r&token={token}", headers=NAVIGATING["headers"]).text
    )
