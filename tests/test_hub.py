"""Models by name, from a stand-in for the hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

import octavo as ov
from octavo.checkpoints.checkpoint import Checkpoint
from tests.models import altered, tiny

OLD, NEW = "a" * 40, "b" * 40


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for key, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(key.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def do_GET(self):
        hub = self.server.hub
        _, _, rest = unquote(urlsplit(self.path).path).partition("some/model/")
        kind, revision, *name = rest.split("/", 2)
        commit = hub.branches.get(revision, revision)
        if commit not in hub.commits:
            return self.reply(404, X_Error_Code="RevisionNotFound")
        files = hub.commits[commit]
        tags = {file: hashlib.sha1(content).hexdigest() for file, content in files.items()}
        if kind == "tree":
            rows = [
                {"type": "file", "path": file, "size": len(files[file]), "oid": tags[file]} for file in files
            ]
            return self.reply(200, json.dumps(rows).encode())
        if kind == "revision":
            info = {"id": "some/model", "sha": commit, "siblings": [{"rfilename": file} for file in files]}
            hub.branches |= hub.pushed
            return self.reply(200, json.dumps(info).encode())
        if hub.gated:
            return self.reply(401, X_Error_Code="GatedRepo", X_Error_Message="Restricted; log in first.")
        hub.fetched.add(name[0])
        return self.reply(200, files[name[0]], ETag=tags[name[0]], X_Repo_Commit=commit)

    do_HEAD = do_GET


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """`pushed` moves branches just after the first has been looked up."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.hub = SimpleNamespace(commits={}, branches={"main": OLD}, pushed={}, gated=False, fetched=set())
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    yield server.hub
    server.shutdown()
    server.server_close()


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_all_files_come_from_one_revision(hub, tmp_path):
    hub.commits = {OLD: files_in(tiny()), NEW: files_in(tiny(num_hidden_layers=1))}
    hub.branches["v1"] = OLD
    hub.pushed = {"main": NEW}
    assert ov.load_model("some/model").encode("a") == ov.load_model(tiny()).encode("a")
    for revision, layers in [(None, 1), ("v1", 2), (OLD, 2)]:
        assert f"layers={layers}" in repr(ov.load_model("some/model", revision=revision))
    with pytest.raises(OSError, match="Revision Not Found"):
        ov.load_model("some/model", revision="v2")
    with pytest.raises(ValueError, match="a revision is for a model on the hub"):
        ov.load_model(altered(tiny(), tmp_path), revision="v1")


def test_the_hubs_own_explanation_is_given_in_one_line(hub):
    hub.commits = {OLD: files_in(tiny())}
    hub.gated = True
    with pytest.raises(OSError, match=r"^load_model: some/model .*gated repo.*log in first"):
        ov.load_model("some/model")


def test_one_gguf_file_is_chosen_and_no_other_is_fetched(hub, tmp_path, monkeypatch, caplog):
    convert = pytest.importorskip("tests.ggufs").convert
    (folder := tmp_path / "repo").mkdir()
    convert(tiny(), folder / "m-F32.gguf")
    convert(tiny(), folder / "m-Q8_0.gguf", {"^output": "Q8_0"}, split_max_tensors=15)
    files = {("8/" if "Q8" in name else "") + name: content for name, content in files_in(folder).items()}
    hub.commits = {OLD: files | {"mmproj-F32.gguf": b"", "m.mmproj-F32.gguf": b""}}
    first = "8/m-Q8_0-00001-of-00002.gguf"
    with pytest.raises(ValueError, match=f"choose one of: some/model/{first}, some/model/m-F32.gguf$"):
        ov.load_model("some/model")
    for missing in ("some/model/m-Q4_0.gguf", "some/model:Q4_0"):
        with pytest.raises(FileNotFoundError, match=r"Q4_0.*m-F32\.gguf"):
            ov.load_model(missing)
    assert not hub.fetched
    assert Checkpoint("test", f"some/model/{first}").foreign == "Q8_0"
    assert hub.fetched == {name for name in files if "Q8" in name}
    assert not Checkpoint("test", "some/model:f32").foreign
    assert "No files matched" not in caplog.text
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert Checkpoint("test", "some/model:Q8_0").foreign == "Q8_0"
