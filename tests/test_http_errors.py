# SPDX-License-Identifier: GPL-2.0-or-later
"""Servers that refuse or misbehave: nginx where it can be made to, else a mock."""

import itertools
import random
import re
import shutil
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from rig import tool
from rig.disks import MIB, Drive, idle_args
from rig.nginx import reserve_port
from rig.qmp import CommandError
from rig.served import Recording
from rig.vm import VM, QemuDied


def refusal(url, command="load-cp"):
    """The error that `url` gives, after which the VM still runs."""
    with VM(idle_args()) as vm:
        with pytest.raises(CommandError) as error:
            vm.qmp(command, store=url)
        assert vm.qmp("query-status")["running"]
    return str(error.value)


@pytest.mark.parametrize(
    ("directives", "message"),
    [
        ("location /run.cp { return 404; }", r"run.cp/header'.*no such file \(HTTP 404\)"),
        ("location /run.cp/catalog { return 404; }", r"run.cp/catalog'.*HTTP 404"),
        ("location /run.cp/segments { deny all; }", r"segments/00000001'.*denies.*HTTP 403"),
        ("max_ranges 0;", "ignores byte ranges"),
        ('location /run.cp { return 200 "Please log in"; }', "not a checkpoint store"),
        ("location /run.cp { return 400; }", "HTTP 400"),
        ("location /run.cp { return 302 $uri; }", "redirects"),
        ("location /run.cp { return 302 file://$document_root$uri; }", "not allowed.*file"),
        ("location /run.cp { return 302 ftp://$http_host$uri; }", "not allowed.*ftp"),
    ],
)
def test_refusal_is_explained_and_not_retried(nginx, recording, directives, message):
    nginx.start(directives)
    error = refusal(nginx.url(recording.store))
    assert re.search(message, error) and "attempts" not in error


def test_missing_segment(nginx, recording):
    shutil.rmtree(recording.store / "segments")
    assert re.search("lacks chunk .* of segment 00000001", refusal(nginx.url(recording.store)))


def test_empty_catalog(nginx, recording):
    (recording.store / "catalog").write_bytes(b"")
    assert "no checkpoints yet" in refusal(nginx.url(recording.store))


def test_refused_connection(http_cache):
    with reserve_port() as holder:
        error = refusal(f"http://127.0.0.1:{holder.getsockname()[1]}/run.cp")
    assert "cannot connect to the server" in error and "attempts" not in error


def test_unknown_certificate(nginx, recording):
    nginx.start_tls()
    assert re.search("not trusted.*CURL_CA_BUNDLE", refusal(nginx.url(recording.store, tls=True)))
    assert not nginx.requests()


def test_certificate_for_another_name(nginx, recording, monkeypatch):
    monkeypatch.setenv("CURL_CA_BUNDLE", str(nginx.start_tls(name="DNS:other.invalid")))
    assert re.search("not trusted.*name", refusal(nginx.url(recording.store, tls=True)))
    assert not nginx.requests()


def test_https_is_not_redirected_to_http(nginx, recording, monkeypatch):
    redirect = f"if ($https) {{ return 302 http://127.0.0.1:{nginx.port}$uri; }}"
    monkeypatch.setenv("CURL_CA_BUNDLE", str(nginx.start_tls(redirect)))
    assert "not allowed" in refusal(nginx.url(recording.store, tls=True))
    assert [request.status for request in nginx.requests()] == [302]


def test_password_and_query_are_sent_but_never_shown(nginx, recording):
    (nginx.folder / "users").write_text("me:{PLAIN}secret@1\n")
    nginx.start(
        "location /run.cp { auth_basic store; auth_basic_user_file users;"
        "if ($arg_token != secret2) { return 403; } }"
    )
    plain = nginx.url(recording.store)
    url = plain.replace("//", "//me:secret%401@") + "?token=secret2"
    with recording.load(url, 2) as vm:
        recording.assert_at(vm, 2)
        assert vm.qmp("query-cp")["store"] == plain
    with pytest.raises(QemuDied) as died:
        recording.load(url, 7)
    for message, text in [
        (f"'{plain}' has no checkpoint 7", died.value.stderr),
        ("HTTP 401", refusal(url.replace("%401", "3"))),
        ("HTTP 403", refusal(url + "3")),
        ("malformed", refusal(url.replace("%40", "/"))),
        ("can only be read", refusal(url, "start-cp")),
        ("through ftp://", refusal(url.replace("http", "ftp"))),
    ]:
        assert message in text and "secret" not in text


@pytest.mark.parametrize(
    "url",
    [
        "http:/me:secret@{host}/run.cp",
        "http//me:secret@{host}/run.cp",
        " http://me:secret@{host}/run.cp",
        "me:secret@{host}/run.cp",
        "http:/{host}/run.cp?token=secret",
        # These have the host where the user should be, so that they lead to no other.
        "http://{host}/secret@{host}/run.cp",
        "http://me:a@{host}/secret@{host}/run.cp",
    ],
)
def test_mistyped_url_is_not_shown(nginx, recording, url):
    url = url.format(host=f"127.0.0.1:{nginx.port}")
    for args in [("list", url), ("copy", recording.store, url)]:
        assert "secret" not in tool.run(*args, status=1).stderr
    assert not nginx.requests()


def test_password_of_a_malformed_proxy_is_not_shown(nginx, recording, monkeypatch):
    monkeypatch.delenv("no_proxy")
    monkeypatch.delenv("NO_PROXY", raising=False)
    monkeypatch.setenv("http_proxy", "http://me:secret@127.0.0.1:port")
    error = tool.run("list", nginx.url(recording.store), status=1).stderr
    assert "proxy" in error and "secret" not in error


class Handler(BaseHTTPRequestHandler):
    """Hands each request for a range, from `first` to before `end`, to the test."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        self.file = self.server.root / self.path[1:]
        size = self.file.stat().st_size
        with suppress(ConnectionError):
            if first < size:
                self.server.behave(self, first, min(last + 1, size))
            else:
                self.send_error(416)

    def log_message(self, *args):
        pass

    def send_range(self, first, end, *, total=None, lose=0):
        self.send_response(206)
        total = total or self.file.stat().st_size
        self.send_header("Content-Range", f"bytes {first}-{end - 1}/{total}")
        self.send_header("Content-Length", str(end - first))
        self.end_headers()
        with self.file.open("rb") as file:
            file.seek(first)
            self.wfile.write(file.read(end - first - lose))
        self.close_connection = lose > 0

    def stall(self):
        """Until the client hangs up."""
        self.rfile.read()
        self.close_connection = True


@pytest.fixture
def mock(recording, http_cache):
    """Call it with what the server is to do, to get the store's URL."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root = recording.folder
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()

        def serve(behave):
            server.behave = behave
            return f"http://127.0.0.1:{server.server_port}/run.cp"

        yield serve
        server.shutdown()
        thread.join()


def test_passing_failures_are_retried(mock, recording, monkeypatch):
    monkeypatch.setenv("QEMU_CP_HTTP_TIMEOUT", "6")
    count = itertools.count()

    def behave(handler, first, end):
        match next(count):
            case 0 | 1:
                handler.send_error(503)
            case 4:
                handler.send_error(429)
            case 7 | 20:
                handler.send_range(first, end, lose=(end - first + 1) // 2)
            case 10 | 11:
                handler.close_connection = True
            case 23:
                handler.stall()
            case _:
                handler.send_range(first, end)

    recording.assert_loads(mock(behave), 2)
    assert next(count) > 24


def test_copy_catches_up_with_a_store_that_is_pruned_sooner(mock, tmp_path):
    (tmp_path / "live").mkdir()
    live = Recording.new(tmp_path / "live", disk_size=21 * MIB)
    rng, sent = random.Random(0), 0

    def step(mib):
        """A checkpoint with new noise at the end of the disk."""
        (tmp_path / "noise").write_bytes(rng.randbytes(mib * MIB))
        Drive(writer, tmp_path).io(f"write -q -s {tmp_path / 'noise'} {21 - mib}M {mib}M")
        return live.step(writer)

    def prune_every_8_mib(handler, first, end):
        nonlocal sent
        handler.send_range(first, end)
        sent += end - first
        if sent > 8 * MIB:
            sent = 0
            tool.run("prune", live.store, "--keep", step(1))

    with VM(live.args) as writer:
        step(21)
        tool.run("copy", mock(prune_every_8_mib).replace("run", "live/run"), tmp_path / "here.cp")
    (id,) = tool.ids(tmp_path / "here.cp")
    assert id > 1
    live.assert_loads(str(tmp_path / "here.cp"), id)


def test_server_that_sends_ranges_in_parts(mock, recording):
    url = mock(lambda handler, first, end: handler.send_range(first, min(end, first + 100_000)))
    recording.assert_loads(url, 2)


def test_retries_back_off_and_end(mock, monkeypatch):
    monkeypatch.setenv("QEMU_CP_HTTP_TIMEOUT", "1")
    seen = []
    error = refusal(mock(lambda handler, *_: (seen.append(1), handler.send_error(503))))
    assert f"after {len(seen)} attempts, the server answers HTTP 503" in error
    assert 2 <= len(seen) <= 8


def test_server_that_never_answers(mock, monkeypatch):
    monkeypatch.setenv("QEMU_CP_HTTP_TIMEOUT", "1")
    assert "does not answer in time" in refusal(mock(lambda handler, *_: handler.stall()))


@pytest.mark.parametrize(
    ("behave", "message"),
    [
        (lambda handler, first, end: handler.send_range(0, end - first), "another range"),
        (lambda handler, first, end: handler.send_range(first, end + 1), "another range"),
        (lambda handler, first, end: handler.send_range(first, end, total=-1), "another range"),
        (lambda handler, first, end: handler.send_range(first, end, total="*"), "tell its size"),
        (lambda handler, first, end: handler.send_range(first, end, total=2**62), "longer than"),
    ],
    ids=["elsewhere", "too-long", "negative-size", "no-size", "absurd-size"],
)
def test_wrong_answer_about_the_catalog(mock, behave, message):
    def serve(handler, first, end):
        if handler.file.name == "catalog":
            behave(handler, first, end)
        else:
            handler.send_range(first, end)

    assert message in refusal(mock(serve))
