"""Reading back what the real W&B client wrote."""

import json
import struct
import threading
from socketserver import BaseRequestHandler, TCPServer
from types import SimpleNamespace

import pytest

_HEADER, _BLOCK = 7, 32768
_UNSET = "MODE API_KEY IDENTITY_TOKEN_FILE ERROR_REPORTING PROJECT ENTITY NAME RUN_GROUP TAGS RUN_ID DIR"


@pytest.fixture
def wandb_runs(tmp_path, monkeypatch):
    """A user who is not logged in. Every address leads to a local listener, and the test fails if it is called."""
    import wandb

    calls = []

    class Listener(BaseRequestHandler):
        def handle(self):
            calls.append(self.request.recv(200))

    with TCPServer(("127.0.0.1", 0), Listener) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        for name in ("WANDB_BASE_URL", "HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{server.server_address[1]}")
        for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "NETRC"):
            monkeypatch.setenv(name, str(tmp_path / name.lower()))
        for name in _UNSET.split():
            monkeypatch.delenv(f"WANDB_{name}", raising=False)
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        yield lambda folder: [_read(path) for path in sorted(folder.glob("wandb/offline-run-*/*.wandb"))]
        wandb.teardown()
        server.shutdown()
    assert calls == []


def _read(path):
    run = SimpleNamespace(history=[], summary={}, metrics={}, artifacts={}, files=path.parent / "files")
    for record in _records(path.read_bytes()):
        if record.HasField("run"):
            run.id, run.name, run.group = record.run.run_id, record.run.display_name, record.run.run_group
            run.project, run.entity = record.run.project, record.run.entity
            run.notes, run.job_type = record.run.notes, record.run.job_type
            run.tags, run.config = list(record.run.tags), _values(record.run.config.update)
        if record.HasField("history"):
            run.history.append(_values(record.history.item))
        if record.HasField("metric"):
            run.metrics[record.metric.name or record.metric.glob_name] = record.metric.step_metric
        if record.HasField("artifact"):
            run.artifacts[record.artifact.type] = [entry.path for entry in record.artifact.manifest.contents]
        run.summary |= _values(record.summary.update)
    (table,) = (json.loads(file.read_text()) for file in path.parent.glob("files/media/table/*.json"))
    run.table = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    return run


def _values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def _records(data):
    """LevelDB's log format: a record is split into pieces at the ends of blocks."""
    from wandb.proto.wandb_internal_pb2 import Record

    position, payload = _HEADER, b""
    while position + _HEADER <= len(data):
        if (room := -position % _BLOCK) and room < _HEADER:
            position += room
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        position += _HEADER + length
        payload += data[position - length : position]
        if kind in (1, 4):  # a whole record, or a last piece
            yield Record.FromString(payload)
            payload = b""
