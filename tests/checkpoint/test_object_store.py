"""S3, served by moto on loopback."""

import shutil
import threading
import uuid

import boto3
import pytest
import torch
from moto.server import DomainDispatcherApplication, create_backend_app
from safetensors.torch import load_file
from werkzeug.serving import make_server

from foundry_ext import train
from foundry_ext.checkpoint.export.hf_folder import export
from foundry_ext.checkpoint.storage.lock import Lease
from foundry_ext.checkpoint.storage.stores import RemoteStore
from foundry_ext.errors import CheckpointError
from tests.support.checkpoints import contents, exit_codes
from tests.support.processes import run_ranks
from tests.support.runs import step_metrics, tiny_config

pytestmark = pytest.mark.slow

SECRET = "dummy-secret-for-moto"
REFUSAL = b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"


class Bucket:
    """A server with one bucket. It refuses uploads whose path has `refused` in it."""

    def __init__(self):
        self.name, self.refused = f"bucket-{uuid.uuid4().hex[:8]}", None
        self.uri = f"s3://{self.name}/saves"
        self.moto = DomainDispatcherApplication(create_backend_app)
        self.server = make_server("127.0.0.1", 0, self.serve, threaded=True)
        self.endpoint = f"http://127.0.0.1:{self.server.port}"

    def serve(self, request, respond):
        if request["REQUEST_METHOD"] == "PUT" and self.refused and self.refused in request["PATH_INFO"]:
            request["wsgi.input"].read(int(request["CONTENT_LENGTH"]))
            respond("403 Forbidden", [("Content-Length", str(len(REFUSAL)))])
            return [REFUSAL]
        return self.moto(request, respond)

    def checkpoints(self):
        keys = [each["Key"] for each in self.client.list_objects_v2(Bucket=self.name)["Contents"]]
        return [key.split("/")[1] for key in keys if key.endswith("/manifest.json")]


@pytest.fixture
def bucket(monkeypatch, tmp_path):
    bucket = Bucket()
    environment = {
        "S3_ENDPOINT_URL": bucket.endpoint,
        "AWS_ENDPOINT_URL": bucket.endpoint,
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(tmp_path / "no-config"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "no-credentials"),
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    threading.Thread(target=bucket.server.serve_forever, daemon=True).start()
    bucket.client = boto3.Session().client("s3", endpoint_url=bucket.endpoint)
    bucket.client.create_bucket(Bucket=bucket.name)
    yield bucket
    bucket.server.shutdown()


def test_save_on_two_ranks_then_resume_load_and_export_on_another_machine(bucket, tmp_path):
    saving = {"save_folder": bucket.uri, "save_interval": "1ba", "save_num_checkpoints_to_keep": 1}
    run_ranks(exit_codes, 2, [tiny_config("llama", tmp_path, max_duration="3ba", **saving)])
    assert bucket.checkpoints() == ["ep0-ba1", "ep0-ba2", "ep0-ba3"]  # `keep` is about the local disk
    files = contents(tmp_path / "run")
    assert not any(path.suffix == ".distcp" or SECRET.encode() in content for path, content in files.items())
    losses, trained = step_metrics(tmp_path / "run", "loss"), load_file(tmp_path / "run/hf/model.safetensors")
    shutil.rmtree(tmp_path / "run")

    exported = load_file(export(f"{bucket.uri}/latest", tmp_path / "out") / "model.safetensors")
    torch.testing.assert_close(exported, trained, rtol=0, atol=0)

    bucket.client.put_object(Bucket=bucket.name, Key="saves/ep0-ba3/__1_0.distcp", Body=b"cut short")
    with pytest.warns(UserWarning, match=f"{bucket.uri}/ep0-ba3/__1_0.distcp has 9 bytes"):
        train(tiny_config("llama", tmp_path, max_duration="3ba", **saving))
    assert step_metrics(tmp_path / "run", "loss") == pytest.approx(losses[2:], abs=1e-4)

    other = {"run_dir": str(tmp_path / "other"), "load_path": f"{bucket.uri}/ep0-ba1", "max_duration": "2ba"}
    train(tiny_config("llama", tmp_path, **other))
    assert step_metrics(tmp_path / "other", "loss") == pytest.approx(losses[1:2], abs=1e-4)


@pytest.mark.parametrize("file", ["__0_0.distcp", "manifest.json"])
def test_a_failed_upload_does_not_count_and_loses_nothing(bucket, tmp_path, file):
    config = tiny_config("llama", tmp_path, save_folder=bucket.uri, save_interval="2ba", max_duration="6ba")
    bucket.refused = f"ep0-ba4/{file}"
    with pytest.raises(
        CheckpointError, match=f"Could not upload {bucket.uri}/ep0-ba4/{file}.*Step 4 is kept in"
    ):
        train(config)
    assert bucket.checkpoints() == ["ep0-ba2"]

    bucket.refused = None
    assert "unsent/ep0-ba4" in train(config).state.load_path
    assert step_metrics(tmp_path / "run", "step") == [1, 2, 3, 4, 5, 6]
    assert bucket.checkpoints() == ["ep0-ba2", "ep0-ba6"]
    assert not contents(tmp_path / "run/unsent")


def test_a_stock_checkpoint_behind_composers_link(bucket, tmp_path):
    norm = {"model.model.norm.weight": torch.full((64,), 7.0)}
    torch.save({"state": {"model": norm}}, tmp_path / "stock.pt")
    bucket.client.upload_file(str(tmp_path / "stock.pt"), bucket.name, "saves/ba1-rank0.pt")
    bucket.client.put_object(
        Bucket=bucket.name, Key="saves/latest-rank0.pt.symlink", Body=b"saves/ba1-rank0.pt"
    )
    loading = {
        "load_path": f"{bucket.uri}/latest-rank{{rank}}.pt.symlink",
        "load_strict_model_weights": False,
    }
    with pytest.warns(UserWarning, match="lacks"):
        trainer = train(tiny_config("llama", tmp_path, only_composer_checkpoint=True, **loading))
    assert trainer.state.model.model.model.norm.weight.tolist() == [7.0] * 64


def test_a_missing_bucket_is_reported_before_training(bucket, tmp_path):
    with pytest.raises(CheckpointError, match=r"s3://no-such-bucket/saves.*Check the bucket's name"):
        train(tiny_config("llama", tmp_path, save_folder="s3://no-such-bucket/saves"))
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_a_live_lease_refuses_and_a_dead_one_lapses(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(Lease, "HEARTBEAT_SECONDS", 0.5)
    store = RemoteStore(bucket.uri, tmp_path)
    first = Lease(store)
    with pytest.raises(CheckpointError, match=f"Another run is using {bucket.uri}"):
        Lease(store)
    first._stop.set()  # as if its process had been killed
    first._thread.join()
    Lease(store).release()
