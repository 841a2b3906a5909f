import yaml

from foundry_ext.config import parse_config, without_secrets
from tests.support.configs import VALID, load, mistakes

SECRET = "made-up-secret"


def test_no_secret_is_left_and_the_rest_still_parses(tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", f"{SECRET}-1")
    config = load(
        tmp_path,
        VALID,
        f"variables.login={SECRET}-2",
        "model.use_auth_token=${variables.login}",
        "tokenizer.kwargs={token: '${variables.login}', eos_token: <end-of-text>, pad_token: <pad>}",
        "metadata.note=called with ${oc.env:SOME_API_KEY}",
        f"metadata.storage={{aws_secret_access_key: {SECRET}-3, password: 1234, region: north}}",
        f"loggers.mlflow.tracking_uri=https://me:{SECRET}-4@tracking.example/path",
        f"load_path=https://store.example/model.pt?X-Amz-Signature={SECRET}-5",
    )
    safe = without_secrets(config)
    assert SECRET not in yaml.safe_dump(safe)
    assert config.model["use_auth_token"] == f"{SECRET}-2"

    again = parse_config(safe)
    assert again.model["use_auth_token"] is True
    assert again.tokenizer["kwargs"] == {"token": True, "eos_token": "<end-of-text>", "pad_token": "<pad>"}
    assert again.metadata["storage"] == {"region": "north"}
    assert again.loggers["mlflow"]["tracking_uri"] == "https://tracking.example/path"
    assert again.load_path == "https://store.example/model.pt"


def test_a_config_without_secrets_is_unchanged(tmp_path):
    config = load(tmp_path, VALID, "save_folder=s3://bucket/a@b", "load_ignore_keys=[state/key]")
    assert without_secrets(config) == without_secrets(config.to_dict()) == config.to_dict()


def test_messages_do_not_quote_secrets(tmp_path):
    broken_line = VALID.replace("  flavor: debug", f"  use_auth_token: {SECRET}: x")
    assert SECRET not in "".join(mistakes(tmp_path, broken_line))
    assert SECRET not in "".join(mistakes(tmp_path, VALID, f"model.use_auth_tokn={SECRET}"))
