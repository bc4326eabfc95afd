import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from metacog_nbs.core.errors import MetacogError
from metacog_nbs.core.settings import cache_folder
from metacog_nbs.data import catalogue
from metacog_nbs.data.catalogue import Entry, is_public, locate

CONTENT = b'{"question": "One and one?", "answer": "2"}\n'


@pytest.fixture
def server(monkeypatch):
    """A catalogue with one set, `toy`, served from this process."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests += 1
            self.send_response(server.status)
            self.send_header("Content-Length", str(len(CONTENT)))
            self.end_headers()
            self.wfile.write(server.body)

        def log_message(self, *args):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.status, server.body = 0, 200, CONTENT
        checksum, url = hashlib.sha256(CONTENT).hexdigest(), f"http://127.0.0.1:{server.server_port}/toy"
        entry = Entry("toy", "problems", "test", "toy/test.jsonl", "MIT", "a model", checksum, url)
        monkeypatch.setattr(catalogue, "catalogue", lambda: [entry])
        monkeypatch.delenv("METACOG_DATA", raising=False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_download_once_and_again_if_the_cache_is_damaged(server):
    (path,) = locate("toy")
    assert locate("toy") == [path] and path.read_bytes() == CONTENT and server.requests == 1
    path.write_bytes(CONTENT[:9])
    assert locate("toy")[0].read_bytes() == CONTENT and server.requests == 2


@pytest.mark.parametrize(
    "status, body, cause",
    [(200, CONTENT.upper(), "wrong SHA-256"), (200, CONTENT[:9], "wrong SHA-256"), (404, b"", "404")],
)
def test_a_failed_download_leaves_nothing(server, status, body, cause):
    server.status, server.body = status, body
    with pytest.raises(MetacogError, match=f"{cause}.*METACOG_DATA"):
        locate("toy")
    assert not list(cache_folder().rglob("*"))


def test_the_data_folder_comes_first(server, tmp_path, monkeypatch, caplog):
    own = tmp_path / "toy" / "test.jsonl"
    own.parent.mkdir()
    own.write_bytes(CONTENT * 2)
    monkeypatch.setenv("METACOG_DATA", str(tmp_path))
    assert locate("toy") == [own] and server.requests == 0
    assert "differs from the published" in caplog.text


def test_wrong_names(server, tmp_path):
    (tmp_path / "quiz.csv").touch()
    for source, split, cause in [
        ("tooy", "test", "Did you mean 'toy'"),
        ("toy", "train", "no 'train' split. It has: test"),
        ("mgsm:xx", "test", "Unknown MGSM language"),
        (str(tmp_path / "quis.csv"), "test", "Did you mean 'quiz.csv'"),
        (str(tmp_path), "test", "no file such as train.jsonl"),
        ("", "test", "Unknown data set"),
    ]:
        with pytest.raises(MetacogError, match=cause):
            locate(source, split)
    assert server.requests == 0


def test_shards_join_but_two_formats_do_not(tmp_path):
    shards = [tmp_path / f"train-0000{i}-of-00002.parquet" for i in range(2)]
    for path in shards:
        path.touch()
    assert locate(str(tmp_path), "train") == shards
    (tmp_path / "train.csv").touch()
    with pytest.raises(MetacogError, match="has both"):
        locate(str(tmp_path), "train")


def test_only_catalogue_names_are_public():
    assert [is_public(name) for name in ("r1_math", "mgsm:te", "bundled", "quiz.csv")] == [True, True, False, False]


def test_checksums_match_the_public_files(public_data):
    for entry in catalogue.catalogue():
        assert catalogue._matches(entry, (public_data / entry.path).read_bytes()), entry.path
        assert not catalogue._matches(entry, b"[]")
    assert len(locate("math_skills", "train")) == len(locate("math_skills", "test")) == 7


def test_a_set_that_is_joined_from_several_files_says_so_and_asks_no_server(monkeypatch):
    monkeypatch.delenv("METACOG_DATA", raising=False)
    monkeypatch.setattr(catalogue, "urlopen", lambda *_, **__: pytest.fail("It tried to download."))
    with pytest.raises(MetacogError, match="joined from several files .* METACOG_DATA"):
        locate("skillmix_ladder")
