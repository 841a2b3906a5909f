"""S3, served by moto on loopback."""

import os
import shutil
import socket
import threading
import time
import traceback
import uuid
from types import SimpleNamespace

import boto3
import pytest
import torch
from moto.server import DomainDispatcherApplication, create_backend_app
from safetensors.torch import load_file
from werkzeug.serving import make_server

from foundry_ext import storage, train
from foundry_ext.checkpoint.export.hf_folder import export
from foundry_ext.checkpoint.storage.lock import Lease
from foundry_ext.checkpoint.storage.stores import Store
from foundry_ext.errors import CheckpointError, DataError
from foundry_ext.storage import buckets
from tests.support.checkpoints import contents, curve, exit_code, exit_codes
from tests.support.faults import CODE_PATHS
from tests.support.processes import run_ranks
from tests.support.runs import step_metrics, tiny_config

pytestmark = pytest.mark.slow

SECRET = "dummy-secret-for-moto"
REFUSAL = b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"


class Bucket:
    """A server with one bucket. It refuses `methods` on paths that have `refused` in them."""

    def __init__(self):
        self.name, self.refused = f"bucket-{uuid.uuid4().hex[:8]}", None
        self.methods, self.before_put = ("PUT",), lambda path: None
        self.is_down, self.headers = lambda path: False, set()
        self.uri = f"s3://{self.name}/saves"
        self.moto = DomainDispatcherApplication(create_backend_app)
        self.server = make_server("127.0.0.1", 0, self.serve, threaded=True)
        self.endpoint = f"http://127.0.0.1:{self.server.port}"

    def serve(self, request, respond):
        self.headers |= set(request)
        if outage := self.is_down(request["PATH_INFO"]):
            request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
            if outage == "dropped":
                request["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
            respond("503 Service Unavailable", [("Content-Length", "0")])
            return []
        if request["REQUEST_METHOD"] == "PUT":
            self.before_put(request["PATH_INFO"])
        if (
            request["REQUEST_METHOD"] in self.methods
            and self.refused
            and self.refused in request["PATH_INFO"]
        ):
            request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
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
        "AWS_MAX_ATTEMPTS": "1",  # so that only our own retries get past a fault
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
    with pytest.raises(CheckpointError, match=f"Could not .* {bucket.uri}/ep0-ba4/{file}.*Step 4 is kept in"):
        train(config)
    assert bucket.checkpoints() == ["ep0-ba2"]

    bucket.refused = None
    last = step_metrics(tmp_path / "run", "step")[-1]  # It trained on until the upload had failed.
    assert train(config).state.load_path == f"{bucket.uri}/ep0-ba{last}"
    assert step_metrics(tmp_path / "run", "step") == [1, 2, 3, 4, 5, 6]
    assert bucket.checkpoints() == [f"ep0-ba{step}" for step in sorted({2, 4, last, 6})]
    assert not contents(tmp_path / "run/unsent")


def test_another_runs_saves_in_the_same_folder_do_not_discard_an_unsent_one(bucket, tmp_path):
    def config(name):
        saving = {"save_folder": bucket.uri, "save_filename": "{run_name}-ba{batch}", "max_duration": "1ba"}
        return tiny_config("llama", tmp_path, run_name=name, run_dir=str(tmp_path / name), **saving)

    bucket.refused = "ba1/manifest.json"
    with pytest.raises(CheckpointError, match="Step 1 is kept in"):
        train(config("first"))
    bucket.refused = None
    train(config("second"))
    assert train(config("first")).state.load_path == f"{bucket.uri}/first-ba1"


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
        "load_weights_only": True,
    }
    with pytest.warns(UserWarning, match="lacks"):
        trainer = train(tiny_config("llama", tmp_path, only_composer_checkpoint=True, **loading))
    assert trainer.state.model.model.model.norm.weight.tolist() == [7.0] * 64


def test_a_download_that_a_killed_run_left_is_not_taken_for_the_buckets_file(bucket, tmp_path):
    def upload(value):
        norm = {"model.model.norm.weight": torch.full((64,), value)}
        torch.save({"state": {"model": norm}}, tmp_path / "stock.pt")
        storage.upload(tmp_path / "stock.pt", f"{bucket.uri}/stock.pt")

    upload(1.0)
    Store(f"{bucket.uri}/stock.pt", tmp_path / "run/.downloads").fetch("")
    upload(7.0)
    loading = {"load_path": f"{bucket.uri}/stock.pt", "load_strict_model_weights": False}
    config = tiny_config("llama", tmp_path, max_duration="1ba", load_weights_only=True, **loading)
    with pytest.warns(UserWarning, match="lacks"):
        trainer = train(config)
    assert trainer.state.model.model.model.norm.weight.tolist() == pytest.approx([7.0] * 64, abs=0.1)


def test_a_missing_bucket_is_reported_before_training(bucket, tmp_path):
    with pytest.raises(CheckpointError, match=r"s3://no-such-bucket/saves.*Check the bucket's name"):
        train(tiny_config("llama", tmp_path, save_folder="s3://no-such-bucket/saves"))
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_a_live_lease_refuses_and_a_dead_one_lapses(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(Lease, "HEARTBEAT_SECONDS", 0.5)
    store = Store(bucket.uri, tmp_path)
    first = Lease(store)
    with pytest.raises(CheckpointError, match=f"Another run is using {bucket.uri}"):
        Lease(store)
    first._stop.set()  # as if its process had been killed
    first._thread.join()
    Lease(store).release()


def test_of_two_runs_that_both_find_the_lease_free_only_one_takes_it(bucket, tmp_path, monkeypatch):
    store, rivals, wait = Store(bucket.uri, tmp_path), [], Lease._wait_for_expiry

    def overtaken(lease):
        version = wait(lease)
        with monkeypatch.context() as patch:
            patch.setattr(Lease, "_wait_for_expiry", wait)
            rivals.append(Lease(store))
        return version

    monkeypatch.setattr(Lease, "_wait_for_expiry", overtaken)
    for _ in ("with no file yet", "with a released one"):
        with pytest.raises(CheckpointError, match="Another run is using"):
            Lease(store)
        rivals.pop().release()


def test_a_denied_download_is_not_taken_for_damage(bucket, tmp_path):
    config = tiny_config("llama", tmp_path, save_folder=bucket.uri, save_interval="1ba", max_duration="2ba")
    train(config)
    bucket.methods, bucket.refused = ("HEAD", "GET"), "ep0-ba2/__0_0.distcp"
    with pytest.raises(CheckpointError, match=r"Could not read .*ep0-ba2/__0_0.distcp.*Denied.*credentials"):
        train(config)
    assert step_metrics(tmp_path / "run", "step") == [1, 2]


def test_a_stop_reaches_the_disk_while_an_earlier_upload_is_stuck(bucket, tmp_path):
    seen = []

    def hold_until_step_3_is_written(path):
        deadline = time.monotonic() + 20
        while path.endswith("ep0-ba2/__0_0.distcp") and not seen and time.monotonic() < deadline:
            seen.extend(tmp_path.glob("run/unsent/ep0-ba3*/manifest.json"))
            time.sleep(0.05)

    bucket.before_put = hold_until_step_3_is_written
    stopping = {"code_paths": CODE_PATHS, "callbacks": {"send_signal": {"steps": [3]}}}
    assert (
        exit_code(tiny_config("llama", tmp_path, save_folder=bucket.uri, save_interval="2ba", **stopping))
        == 143
    )
    assert seen and bucket.checkpoints() == ["ep0-ba2", "ep0-ba3"]


def test_training_goes_on_through_an_outage_and_every_save_arrives(bucket, tmp_path):
    def is_down(path):
        """From the first upload until three later saves wait for theirs."""
        waiting = list(tmp_path.glob("run/unsent/*/manifest.json"))
        if len(waiting) == 4:
            bucket.is_down = lambda path: False
        return bool(waiting)

    bucket.is_down = is_down
    train(tiny_config("llama", tmp_path, save_folder=bucket.uri, save_interval="1ba", max_duration="5ba"))
    assert bucket.is_down is not is_down
    assert bucket.checkpoints() == [f"ep0-ba{step}" for step in range(1, 6)]
    assert not contents(tmp_path / "run/unsent")


def test_training_waits_out_an_outage_of_the_token_cache(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr("foundry_ext.data.batches._TOKENS_AT_ONCE", 1)  # or all is read before step 1
    faults = ["503", "dropped"] * 2

    def is_down(path):
        metrics = tmp_path / "run/metrics.jsonl"
        has_stepped = metrics.exists() and '"loss"' in metrics.read_text()
        return has_stepped and faults and faults.pop()

    settings = {"max_duration": "6ba", "global_train_batch_size": 2, "train_loader__num_workers": 0}
    train(tiny_config("llama", tmp_path, run_dir=str(tmp_path / "local"), **settings))
    bucket.is_down = is_down
    train(tiny_config("llama", tmp_path, train_loader__dataset__cache_dir=bucket.uri, **settings))
    assert not faults
    assert step_metrics(tmp_path / "run", "loss") == step_metrics(tmp_path / "local", "loss")


def test_saves_that_outlast_an_outage_are_all_uploaded_by_the_next_start(bucket, tmp_path, monkeypatch):
    def is_down(path):
        if len(list(tmp_path.glob("run/unsent/*/manifest.json"))) == 2:
            monkeypatch.setattr(buckets, "OUTAGE_SECONDS", 0)
        return "ep0-ba" in path

    config = tiny_config("llama", tmp_path, save_folder=bucket.uri, save_interval="1ba", max_duration="2ba")
    bucket.is_down = is_down
    with pytest.raises(CheckpointError, match=r"503.*Step 1 is kept in"):
        train(config)
    bucket.is_down = lambda path: False
    assert train(config).state.load_path == f"{bucket.uri}/ep0-ba2"
    assert bucket.checkpoints() == ["ep0-ba1", "ep0-ba2"]


@pytest.mark.parametrize("outage", ["503", "dropped"])
def test_every_request_waits_out_ten_minutes_and_no_more(bucket, tmp_path, monkeypatch, outage):
    clock = SimpleNamespace(now=0.0)
    clock.monotonic, clock.sleep = lambda: clock.now, lambda _: setattr(clock, "now", clock.now + 200)
    monkeypatch.setattr(buckets, "time", clock)
    at, file = f"{bucket.uri}/tokens", tmp_path / "tokens"
    for request, result in [
        (lambda: storage.write(at, b"abcdef"), None),
        (lambda: storage.read_range(at, 1, 3), b"bc"),
        (lambda: storage.download(at, file), None),
        (lambda: storage.upload(file, f"{at}-2"), None),
        (lambda: storage.names_in(bucket.uri), {"tokens", "tokens-2"}),
        (lambda: storage.read(f"{at}-2"), b"abcdef"),
    ]:
        clock.now, bucket.is_down = 0, lambda path: clock.now < 599 and outage
        assert request() == result and clock.now == 600
    bucket.is_down = lambda path: outage
    with pytest.raises(DataError, match=f"Could not read {at}"):
        storage.read(at)
    assert clock.now == 1200


def test_another_service_than_amazons_gets_no_checksums_of_the_newer_kind(bucket, tmp_path):
    (tmp_path / "file").write_bytes(b"abc")
    bucket.headers.clear()
    storage.write(f"{bucket.uri}/a", b"abc")
    storage.upload(tmp_path / "file", f"{bucket.uri}/b")
    assert storage.read(f"{bucket.uri}/b") == b"abc"
    assert not [name for name in bucket.headers if "CHECKSUM" in name or "TRAILER" in name]


def test_an_error_shows_no_password_or_signature(bucket):
    with pytest.raises(CheckpointError) as caught:
        storage.read("s3://user:hunter2@bucket/key?X-Amz-Signature=f00dfeed")
    printed = "".join(traceback.format_exception(caught.value, limit=0))
    assert "s3://bucket/key" in printed and "hunter2" not in printed and "f00dfeed" not in printed


def on_own_disk(config, disks):
    """Train as a host of a pod does. Returns the error, and the bytes of tensors that were downloaded."""
    os.chdir(disks[int(os.environ["RANK"])])
    sizes, download = [], storage.download

    def counted(name, path):
        download(name, path)
        sizes.append(path.stat().st_size * name.endswith(".distcp"))

    storage.download = counted
    try:
        train(config)
    except CheckpointError as error:
        return str(error), sum(sizes)
    return None, sum(sizes)


def test_hosts_with_separate_disks_finish_an_upload_and_download_only_their_own_part(bucket, tmp_path):
    disks = [tmp_path / name for name in ("a", "b")]
    for disk in disks:
        disk.mkdir()
    saving = {"save_folder": bucket.uri, "save_interval": "2ba", "run_dir": "run"}
    config = tiny_config("llama", tmp_path, **saving)
    bucket.refused = "ep0-ba4/__1_0.distcp"
    assert all("Step 4 is kept in" in error for error, _ in run_ranks(on_own_disk, 2, config, disks))
    assert all(contents(disk / "run/unsent") for disk in disks)

    bucket.refused = None
    # The hosts come back in another order.
    results = run_ranks(on_own_disk, 2, {**config, "max_duration": "5ba"}, disks[::-1])
    assert [error for error, _ in results] == [None, None]
    assert [record["step"] for record in curve(disks[1] / "run")] == [5]
    assert not any(contents(disk / "run/unsent") for disk in disks)
    listing = bucket.client.list_objects_v2(Bucket=bucket.name, Prefix="saves/ep0-ba4/__")["Contents"]
    assert max(size for _, size in results) < 0.55 * sum(each["Size"] for each in listing)
