import json
import logging
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support.processes import PATIENCE, Child

from dalsegno import Decision, Ensemble, Recovery, Review, Task, TaskExecutionError, ValidationError, redact
from dalsegno.integrations.webhook import Webhook
from dalsegno.integrations.webhook_endpoint import Signer

PATH = "/hooks/k3y-0f-the-channel"


class Channel(BaseHTTPRequestHandler):
    """Answers with each of the server's `statuses` in turn, then with 200. `None` is no answer."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.posts.append(json.loads(body))
        self.server.received.append((self.headers, body))
        self.server.headers = self.headers
        status = self.server.statuses.pop(0) if self.server.statuses else 200
        if status is None:
            self.server.is_closing.wait()
            return
        self.send_response(status, f"About {self.path}")
        self.send_header("Location", self.path)
        self.send_header("Retry-After", "1" if status == 429 else "0")
        self.end_headers()
        self.wfile.write(f"Cannot POST {self.path}".encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def channel():
    with ThreadingHTTPServer(("127.0.0.1", 0), Channel) as server:
        server.posts, server.statuses, server.is_closing = [], [], threading.Event()
        server.received = []
        server.url = f"http://127.0.0.1:{server.server_port}{PATH}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.is_closing.set()
        server.shutdown()


def pipeline(webhook, handler=lambda: "private output", review=None, **options):
    task = Task("A private prompt", name="send", handler=handler, review=review)
    return Ensemble([task], listeners=[webhook], store=":memory:", **options)


def park(webhook, run_id="r"):
    review = Review("A private question", when="after", timeout=600)
    return pipeline(webhook, review=review).run({"to": "private input"}, run_id=run_id)


def test_a_waiting_review_is_announced_without_content(channel):
    webhook = Webhook(channel.url, name="billing")
    request = park(webhook).pending_reviews[0]

    assert webhook.flush(PATIENCE)
    [post] = channel.posts
    assert post["text"].startswith("[billing] Run r waits for a review of task 'send', until 20")
    assert (post["dalsegno"]["request_id"], channel.headers["Content-Type"]) == (
        request.id,
        "application/json",
    )
    assert "private" not in json.dumps(post)


def test_an_escalation_has_the_kind_of_failure_and_none_of_its_text(channel):
    def send():
        raise RuntimeError("private cause")

    webhook = Webhook(channel.url)
    with pytest.raises(TaskExecutionError):
        pipeline(webhook, send).run(run_id="r")

    assert webhook.flush(PATIENCE)
    assert channel.posts == [
        {
            "text": "Run r needs a person: it ended as error. Task 'send' failed: outcome_unknown. "
            "See `dalsegno show r`.",
            "dalsegno": {
                "event": "needs_human_review",
                "run_id": "r",
                "exit_reason": "error",
                "task": "send",
                "kind": "outcome_unknown",
            },
        }
    ]


def test_nothing_is_said_of_a_run_that_needs_nobody(channel, monkeypatch):
    monkeypatch.setattr("dalsegno.integrations.webhook.REVIEWER_WAIT", PATIENCE)  # for a loaded machine
    webhook = Webhook(channel.url)
    assert pipeline(webhook, review=Review(), reviewer=lambda _: Decision.approve()).run().is_complete
    assert webhook.flush(PATIENCE)
    assert channel.posts == []


def test_a_name_cannot_ping_the_channel(channel):
    webhook = Webhook(channel.url)
    park(webhook, "<!channel>")
    assert webhook.flush(PATIENCE)
    assert "<" not in channel.posts[0]["text"]


def test_it_retries_and_obeys_the_servers_hint(channel):
    channel.statuses = [503, 429]
    webhook, began = Webhook(channel.url, recovery=Recovery(backoff=0)), time.monotonic()
    park(webhook)

    assert webhook.flush(PATIENCE)
    assert len(channel.posts) == 3
    assert time.monotonic() - began >= 1


@pytest.mark.parametrize(("status", "requests"), [(404, 1), (302, 1), (500, 3)])
def test_a_failure_is_bounded_and_logged_without_the_url(channel, caplog, status, requests):
    caplog.set_level(logging.DEBUG)
    channel.statuses = [status] * 9
    webhook = Webhook(channel.url, recovery=Recovery(attempts=3, backoff=0))
    output = park(webhook)

    assert webhook.flush(PATIENCE)
    assert (output.side_errors, len(channel.posts)) == ([], requests)
    assert "was not delivered" in caplog.text
    assert str(status) in caplog.text
    assert PATH not in caplog.text + repr(webhook) + redact(f"It failed: {channel.url}")


def test_a_channel_that_hangs_does_not_hold_up_the_run(channel):
    channel.statuses = [None]
    webhook = Webhook(channel.url, timeout=PATIENCE, recovery=Recovery.none())
    output = park(webhook)

    assert (output.status, output.side_errors) == ("waiting", [])
    assert not webhook.flush(0.1)


def test_a_login_in_the_url_is_sent_as_a_header(channel):
    webhook = Webhook(channel.url.replace("//", "//ann:a%40b@"))
    park(webhook)
    assert webhook.flush(PATIENCE)
    assert channel.headers["Authorization"] == "Basic YW5uOmFAYg=="


def run_and_exit(url):
    program = (
        "import sys; from dalsegno import *; from dalsegno.integrations.webhook import Webhook\n"
        "task = Task('Send', name='send', handler=lambda: 1, review=Review())\n"
        "Ensemble([task], listeners=[Webhook(sys.argv[1], timeout=1000)]).run()"
    )
    return subprocess.run([sys.executable, "-c", program, url], capture_output=True, timeout=PATIENCE)


def test_a_process_that_exits_at_once_still_gets_its_alert_out(channel):
    channel.statuses = [503]
    ended = run_and_exit(channel.url)
    assert (ended.returncode, ended.stderr, len(channel.posts)) == (0, b"", 2)


def test_a_process_exits_though_the_channel_hangs(channel):
    channel.statuses = [None]
    assert run_and_exit(channel.url).returncode == 0


def park_once(url):
    park(Webhook(url))


def test_a_multiprocessing_child_gets_its_alert_out(channel):
    channel.statuses = [503]
    Child(park_once, channel.url).result()
    assert len(channel.posts) == 2


@pytest.mark.parametrize(
    "url", [None, "", "k3y", "file:///k3y", "http://127.0.0.1:k3y/", "http://[k3y", "http://h/k3y x"]
)
def test_a_bad_url_is_refused_without_being_quoted(url):
    with pytest.raises(ValidationError) as caught:
        Webhook(url)
    assert "k3y" not in str(caught.value)


KEY = "MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw"  # of the test vector that Standard Webhooks publishes


@pytest.mark.parametrize("secret", [f"whsec_{KEY}", KEY, f"whsec_{KEY}\n"])
def test_the_signature_is_that_of_the_published_test_vector(secret):
    assert Signer(secret).headers("msg_p5jXN8AQM9LWM0D4loKWxJek", 1614265330, b'{"test": 2432232314}') == {
        "webhook-id": "msg_p5jXN8AQM9LWM0D4loKWxJek",
        "webhook-timestamp": "1614265330",
        "webhook-signature": "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE=",
    }


def test_an_alert_keeps_its_id_through_a_retry_and_a_redelivery_and_each_post_is_signed(channel):
    channel.statuses, began = [429], int(time.time())
    first, second = (Webhook(channel.url, secret=f"whsec_{KEY}") for _ in range(2))
    ensemble = pipeline(first, review=Review())
    ensemble.run(run_id="r")
    assert first.flush(PATIENCE)
    for event in ensemble.runs.events("r"):
        second(event)
    park(second, "r")  # another store's run of that name
    assert second.flush(PATIENCE)

    ids = [headers["webhook-id"] for headers, _ in channel.received]
    stamps = [int(headers["webhook-timestamp"]) for headers, _ in channel.received]
    assert ids[0] == ids[1] == ids[2] != ids[3]
    assert began <= stamps[0] < stamps[1] <= time.time()
    for (headers, body), message_id, stamp in zip(channel.received, ids, stamps, strict=True):
        assert Signer(KEY).headers(message_id, stamp, body).items() <= {
            (name.lower(), value) for name, value in headers.items()
        }
    assert KEY not in repr(first) + redact(f"It has {KEY} in it") + str(channel.received[0][0])


def test_without_a_secret_nothing_is_signed(channel):
    webhook = Webhook(channel.url)
    park(webhook)
    assert webhook.flush(PATIENCE)
    assert "webhook-signature" not in channel.headers


@pytest.mark.parametrize("secret", ["", "whsec_", "my pass phrase!", "sécret", b"bytes-secret"])
def test_a_secret_that_no_receiver_could_use_is_refused_unquoted(secret):
    with pytest.raises(ValidationError, match=r"^Webhook: secret is not a Standard Webhooks secret\. Give"):
        Webhook("http://127.0.0.1:9/", secret=secret)
