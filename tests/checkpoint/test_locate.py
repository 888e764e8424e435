"""Folders, and a stand-in for the hub on a loopback port, which the real client talks to."""

import hashlib
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_hub_download

from seamline.checkpoint.contents import COMPANIONS, INDEX, QUANT_CONFIGS, SINGLE
from seamline.checkpoint.locate import locate, locate_adapter, locate_tokenizer
from seamline.errors import CheckpointError

MODEL = "owner/model"
NEEDED = {
    "config.json": b"{}",
    "generation_config.json": b'{"eos_token_id": 2}',
    "tokenizer.json": b'{"model": {}}',
    "tokenizer_config.json": b'{"legacy": false}',
    "chat_template.jinja": b"{{ messages }}",
    INDEX: json.dumps({"weight_map": {"a": "a.safetensors", "b": "b.safetensors"}}).encode(),
    "a.safetensors": b"a" * 3000,
    "b.safetensors": b"b" * 5000,
}
UNNEEDED = dict.fromkeys(["consolidated.safetensors", "pytorch_model.bin", "onnx/config.json", "modeling.py"], b"no")


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        hub.on_request(self.path)
        # The hub's `files` are those of its `commit`, to which main points. `older` has those of other commits.
        path = self.path
        for branch, commit in hub.branches.items():
            path = path.replace(f"/{branch}", f"/{commit}")
        commit = next((commit for commit in hub.older if commit in path), hub.commit)
        files = hub.older.get(commit, hub.files)
        headers = {"X-Repo-Commit": commit}
        if hub.refusal:
            status, headers["X-Error-Code"] = hub.refusal
            body = b"{}"
        elif re.fullmatch(rf"/api/models/{MODEL}(/revision/\w+)?", self.path):
            status, body = 200, json.dumps({"id": MODEL, "sha": commit}).encode()
        elif self.path.startswith(f"/api/models/{MODEL}/tree/"):
            tree = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()]
            status, body = 200, json.dumps(tree).encode()
        elif (name := self.path.split("/", 5)[-1]) in files:
            status, body = 200, files[name]
            headers["ETag"] = hashlib.sha1(body).hexdigest()
            if hub.serves_ranges and (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
                status, body = 206, body[int(asked[1]) : int(asked[2]) + 1]
        else:
            status, body = 404, b"{}"
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            hub.sent_bytes += len(body)
            with suppress(ConnectionError):  # a client that wants only a header hangs up
                self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.commit = "c" * 40
        server.files = NEEDED | UNNEEDED
        server.older = {}
        server.requests = []
        server.sent_bytes = 0
        server.serves_ranges = True
        server.refusal = None  # a status and an error code, with which every request is then answered
        server.on_request = lambda path: None
        server.branches = {}  # other than main, each with its commit
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=(0.005,)).start()
        yield server
        server.shutdown()


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def folder_of(parent, *names):
    folder = parent / "mon modèle"
    folder.mkdir()
    for name in names:
        (folder / name).touch()
    return folder


def refused(message):
    return pytest.raises(CheckpointError, match=re.escape(message))


def test_a_folder_is_found_by_itself_by_its_config_and_from_home(tmp_path, monkeypatch, hub):
    folder = folder_of(tmp_path, "config.json", SINGLE)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for model in (str(folder), str(folder / "config.json"), "mon modèle/", "~/mon modèle"):
        assert locate(model, weights=True) == folder
    assert not hub.requests


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["config.json", "pytorch_model.bin"], "only as pickles"),
        (["config.json", "model-Q4_0.gguf", "model-Q8_0.gguf"], "has 2 GGUF models"),
        (["config.json", "model-00001-of-00002.safetensors"], "Fetch the index"),
        (["config.json", "consolidated.safetensors", "adapter_model.safetensors"], "but neither"),
        (["config.json", "4bit.safetensors", "8bit.safetensors"], "but neither"),
        (["config.json"], "--load-format dummy"),
        (["adapter_config.json", "adapter_model.safetensors"], "is an adapter"),
        ([SINGLE], "has no config.json"),
    ],
)
def test_a_model_that_cannot_run_is_refused_as_what_it_is_before_any_download(tmp_path, hub, names, cause):
    hub.files = dict.fromkeys(names, b"{}")
    for model in (str(folder_of(tmp_path, *names)), MODEL):
        with refused(cause):
            locate(model, weights=True)
    assert not any("/resolve/" in request for request in hub.requests)


def test_a_mistyped_path_gets_a_hint_and_never_reaches_the_hub(tmp_path, hub):
    folder = folder_of(tmp_path, "config.json", SINGLE)
    for model, message in {
        str(tmp_path / "mon modele"): f"Did you mean {folder}?",
        str(folder / SINGLE): "is a file",
        str(folder / SINGLE / "deeper"): "does not exist",
        str(tmp_path / "no" / "such"): "does not exist",
        "": "names no model",
    }.items():
        with refused(message):
            locate(model, weights=False)
    assert not hub.requests


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("dir/modle.gguf", "does not exist. Did you mean dir/model.gguf?"),
        ("typo.gguf", "The file typo.gguf does not exist"),
        ("link", "broken link: dir/modell.gguf does not exist. Did you mean dir/model.gguf?"),
        ("dir/model.gguf:Q4_0", "Leave out :Q4_0"),
        ("https://huggingface.co/owner/repo/resolve/main/a/m.gguf?download=true", "id: owner/repo:a/m.gguf"),
        ("https://huggingface.co/owner/repo/blob/v1/config.json", "id: owner/repo --revision v1"),
        ("hf.co/owner/repo:Q4_K_M", "id: owner/repo:Q4_K_M"),
        ("https://example.invalid/m.gguf", "Download it"),
        ("owner/repo/m.gguf", "write owner/repo:m.gguf"),
    ],
)
def test_a_slip_or_a_pasted_name_gets_its_spelling_without_the_hub(name, message, tmp_path, monkeypatch, hub):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "dir").mkdir()
    (tmp_path / "dir" / "model.gguf").touch()
    (tmp_path / "link").symlink_to("dir/modell.gguf")
    with refused(message):
        locate(name, weights=False)
    assert not hub.requests


def test_an_adapter_cannot_be_a_file(tmp_path):
    with refused("must be a PEFT folder"):
        locate_adapter(str(folder_of(tmp_path, "a.gguf") / "a.gguf"))


def test_a_lone_weight_file_of_any_name_is_downloaded_once(hub):
    wanted = {"config.json": b"{}", "gptq_model-4bit-128g.safetensors": b"weights"}
    hub.files = wanted | UNNEEDED
    locate(MODEL, weights=False)
    assert contents(locate(MODEL, weights=True)) == wanted
    hub.requests.clear()
    assert contents(locate(MODEL, weights=True)) == wanted
    assert not hub.requests


def test_without_weights_only_the_config_is_downloaded():
    assert contents(locate(MODEL, weights=False)) == {"config.json": b"{}"}


def test_only_what_will_be_read_is_downloaded_and_progress_reaches_its_total():
    reports = []
    assert contents(locate(MODEL, True, lambda done, total: reports.append((done, total)))) == NEEDED
    total = sum(len(data) for name, data in NEEDED.items() if name not in ("config.json", INDEX))
    assert reports == sorted(reports)
    assert reports[-1] == (total, total)


def test_a_model_that_is_whole_in_the_cache_needs_no_network(hub):
    folder = locate(MODEL, weights=True)
    hub.requests.clear()
    assert locate(MODEL, weights=True) == locate(MODEL, weights=False) == folder
    assert not hub.requests


@pytest.mark.parametrize("lost", ["b.safetensors", INDEX, "tokenizer.json"])
def test_a_half_downloaded_model_is_completed(lost):
    file = locate(MODEL, weights=True) / lost
    file.resolve().unlink()
    file.unlink()
    assert contents(locate(MODEL, weights=True)) == NEEDED


def cached_by_another_program(*names):
    return [hf_hub_download(MODEL, name) for name in names]


def test_whatever_another_program_left_out_of_the_cache_is_fetched_once(hub):
    hub.files = wanted = dict.fromkeys((*COMPANIONS, *QUANT_CONFIGS), b"{}") | NEEDED
    cached_by_another_program("config.json", INDEX, "a.safetensors", "b.safetensors")
    cached_by_another_program("tokenizer.json", "tokenizer_config.json")
    hub.older, hub.commit, hub.files = {hub.commit: wanted}, "d" * 40, dict.fromkeys(wanted, b"of a later commit")
    assert contents(locate(MODEL, weights=True)) == wanted
    hub.requests.clear()
    assert contents(locate(MODEL, weights=True)) == wanted
    assert not hub.requests


def test_without_the_hub_a_file_that_is_known_to_be_missing_is_named_if_answers_depend_on_it(monkeypatch):
    folder = locate(MODEL, weights=True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (folder / "chat_template.jinja").unlink()
    assert locate(MODEL, weights=True) == folder
    (folder / "generation_config.json").unlink()
    with refused("lacks generation_config.json"):
        locate(MODEL, weights=True)


def test_without_the_hub_a_cache_that_may_be_whole_still_runs(hub):
    cached_by_another_program(*NEEDED)
    hub.refusal = (503, "")
    assert contents(locate(MODEL, weights=True)) == NEEDED


@pytest.mark.parametrize("moves_at", [INDEX, "a.safetensors", "/tree/cccc"])
def test_a_branch_that_moves_during_a_download_leaves_one_commit(hub, moves_at):
    def move(path):
        if moves_at in path and not hub.older:
            hub.older, hub.commit, hub.files = {hub.commit: hub.files}, "d" * 40, dict.fromkeys(NEEDED, b"later")

    hub.on_request, vetted = move, []
    folder = locate(MODEL, weights=True, before_weights=vetted.append)
    assert hub.older
    assert (contents(folder), vetted) == (NEEDED, [folder])


def test_a_revision_and_a_folder_for_downloads_can_be_named(hub, tmp_path):
    hub.older, hub.files = {"a" * 40: NEEDED}, {}
    folder = locate(MODEL, weights=True, revision="a" * 40, download_dir=str(tmp_path / "elsewhere"))
    assert contents(folder) == NEEDED
    assert folder.is_relative_to(tmp_path / "elsewhere")
    assert not (tmp_path / "cache").exists()


def test_a_branch_is_cached_apart_from_main_and_then_needs_no_network(hub, tmp_path):
    tuned = NEEDED | {"a.safetensors": b"tuned"}
    hub.older, hub.branches = {"a" * 40: tuned}, {"tuned": "a" * 40}
    download_dir = str(tmp_path / "elsewhere")
    for _ in range(2):
        hub.requests.clear()
        assert contents(locate(MODEL, weights=True, revision="tuned", download_dir=download_dir)) == tuned
        assert contents(locate(MODEL, weights=True, download_dir=download_dir)) == NEEDED
    assert not hub.requests
    assert not (tmp_path / "cache").exists()


def test_an_unknown_revision_is_named(hub):
    hub.refusal = (404, "RevisionNotFound")
    with refused("has no branch, tag or commit v9"):
        locate(MODEL, weights=True, revision="v9")


def test_a_folder_for_downloads_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with refused("Give another --download-dir"):
        locate(MODEL, weights=True, download_dir=str(tmp_path / "file" / "downloads"))


def test_shards_are_downloaded_in_parallel(hub):
    both_requested = threading.Barrier(2, timeout=30)

    def wait_for_the_other_shard(path):
        if path.endswith(".safetensors"):
            both_requested.wait()

    hub.on_request = wait_for_the_other_shard
    assert contents(locate(MODEL, weights=True)) == NEEDED
    assert not both_requested.broken


TOKENIZER = {name: NEEDED[name] for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")}


def test_a_tokenizer_needs_no_config_and_no_weights(hub, tmp_path):
    folder = folder_of(tmp_path, "tokenizer.json")
    assert locate_tokenizer(str(folder)) == locate_tokenizer(str(folder / "tokenizer.json")) == folder
    assert not hub.requests

    hub.older, hub.files = {"a" * 40: TOKENIZER}, {}
    for _ in range(2):
        hub.requests.clear()
        downloaded = locate_tokenizer(MODEL, "a" * 40, str(tmp_path / "elsewhere"))
        assert contents(downloaded) == TOKENIZER
        assert downloaded.is_relative_to(tmp_path / "elsewhere")
    assert not hub.requests


def test_a_whole_models_tokenizer_comes_without_its_weights():
    assert contents(locate_tokenizer(MODEL)) == TOKENIZER | {"config.json": b"{}"}


def test_a_tokenizer_without_a_vocabulary_is_refused(hub, tmp_path):
    hub.files = {"config.json": b"{}", "tokenizer_config.json": b"{}"}
    folder = folder_of(tmp_path, *hub.files)
    for name in (str(folder), MODEL):
        with refused("has no tokenizer"):
            locate_tokenizer(name)
    with refused("is a file"):
        locate_tokenizer(str(folder / "config.json"))


def test_an_adapter_is_downloaded_once(hub, tmp_path):
    adapter = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"factors"}
    hub.files = adapter | UNNEEDED
    for _ in range(2):
        hub.requests.clear()
        assert contents(locate_adapter(MODEL, download_dir=str(tmp_path / "elsewhere"))) == adapter
    assert not hub.requests
    assert not (tmp_path / "cache").exists()


def test_cached_weights_without_a_tokenizer_still_run_offline(hub, monkeypatch):
    hub.files = {"config.json": b"{}", SINGLE: b"weights"}
    folder = locate(MODEL, weights=True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate(MODEL, weights=True) == folder


def test_a_shard_that_the_hub_lacks_is_named_before_the_others_are_downloaded(hub):
    del hub.files["b.safetensors"]
    with refused("lacks b.safetensors"):
        locate(MODEL, weights=True)
    assert not any("a.safetensors" in request for request in hub.requests)


@pytest.mark.parametrize(
    ("refusal", "message"),
    [((401, "RepoNotFound"), "Check the spelling"), ((403, "GatedRepo"), "is gated"), ((503, ""), "HTTP 503")],
)
def test_each_refusal_of_the_hub_has_its_own_way_forward(hub, refusal, message):
    hub.refusal = refusal
    with refused(message):
        locate(MODEL, weights=True)


def test_an_unreachable_hub_and_offline_mode_are_told_apart(hub, monkeypatch):
    monkeypatch.setattr(Hub, "do_GET", lambda self: None)  # Hangs up.
    with refused("Check the connection"):
        locate(MODEL, weights=False)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with refused("HF_HUB_OFFLINE is set"):
        locate(MODEL, weights=False)
