import subprocess
import sys

import pytest
import yaml

from foundry_ext.config import parse_config, without_secrets
from foundry_ext.config.redaction import same_apart_from_secrets
from foundry_ext.redaction import hide_in_text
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


def test_a_word_that_is_also_a_password_is_hidden_only_where_it_is_the_password(tmp_path, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "postgres")
    variables = "{engine: postgres, login: '${oc.env:DB_PASSWORD}', password: 1234, name: swordfish}"
    config = load(
        tmp_path,
        VALID.replace("  length: 64", f"  <<: {variables}\n  length: 64"),
        "train_loader.dataset.path=postgres-docs",
        "metadata.db={password: '${oc.env:DB_PASSWORD}', table: '${variables.engine}-logs'}",
        "metadata.copy=${metadata.db}",
        "metadata.notes=['-p ${variables.login}', '${variables.password}', 'as ${variables.name}']",
        "model.use_auth_token=${variables.name}",
        "eval_loader=[{label: '${variables.login}', name: text, dataset: {path: postgres}}]",
    )
    safe = without_secrets(config)
    assert safe["train_loader"]["dataset"]["path"] == "postgres-docs"
    assert safe["variables"] == {"engine": "postgres", "login": "REDACTED", "name": "REDACTED", "length": 64}
    assert safe["metadata"] == {
        "db": {"table": "postgres-logs"},
        "copy": {"table": "postgres-logs"},
        "notes": ["-p REDACTED", "REDACTED", "as REDACTED"],
    }
    assert safe["eval_loaders"] == [{"label": "REDACTED", "name": "text", "dataset": {"path": "postgres"}}]


def test_secrets_are_told_from_settings_that_look_like_them(monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", f"{SECRET}-1")
    settings = {
        "text_key": "body",
        "metric_key": "metrics/eval/c4/LanguageCrossEntropy",
        "pad_token": "<|reserved_special_token_0|>",
        "folders": ["abfs://container@account.example/a", "https://host.example/a@b"],
    }
    secrets = {"wandb_key": SECRET, "PGPASSWORD": SECRET, "vendor_token": "a1b2" * 6}
    texts = {"url": f"https://{SECRET}@host.example/a", "pasted": f"with {SECRET}-1"}
    hidden = {"url": "https://host.example/a", "pasted": "with REDACTED"}
    assert without_secrets(settings | secrets | texts) == settings | hidden


@pytest.mark.parametrize(
    "overrides",
    [
        ["model.use_auth_token", SECRET],
        [f"model.use_auth_token:{SECRET}"],
        [f"model.use_auth_token:{SECRET}=="],
        [f"model={{use_auth_token:{SECRET}}}"],
        [f"hf_{'madeup' * 6}=1"],
        [f"model.flavor=hf_{'madeup' * 6}"],
        ["seed=${oc.env:DB_PASSWORD}"],
        ["model.flavor=${oc.env:DB_PASSWORD}"],
        ["seed=${${oc.env:DB_PASSWORD}}"],
        ["seed=${oc.coerce:int,${oc.env:DB_PASSWORD}}"],
    ],
)
def test_a_mistyped_override_does_not_echo_a_secret(tmp_path, monkeypatch, overrides):
    monkeypatch.setenv("DB_PASSWORD", SECRET)
    assert "made" not in "".join(mistakes(tmp_path, VALID, *overrides))


def test_a_value_stored_with_a_part_hidden_matches_its_original():
    assert same_apart_from_secrets("REDACTED-docs", "postgres-docs")
    assert same_apart_from_secrets([{"path": "a/postgres"}], [{"path": "a/REDACTED"}])
    assert not same_apart_from_secrets("REDACTED-docs", "postgres-code")
    assert not same_apart_from_secrets(["REDACTED"], ["a", "b"])
    assert not same_apart_from_secrets("REDACTED", None)


def test_a_secret_is_followed_through_relative_and_computed_references(tmp_path):
    variables = "  length: 64\n  password: hunter2\n  which: password\n  near: a-${.password}"
    text = VALID.replace("  length: 64", variables)
    config = load(
        tmp_path, text, "metadata={far: 'b-${variables.near}', named: '${variables.${variables.which}}'}"
    )
    assert config.metadata == {"far": "b-a-hunter2", "named": "hunter2"}
    assert without_secrets(config)["metadata"] == {"far": "b-a-REDACTED", "named": "REDACTED"}


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("can't open 's3://key:ab/cd+e@bucket/a'", "can't open 's3://bucket/a'"),
        ("https://me:p@ss@host.example/a", "https://host.example/a"),
        ("url: /a.pt?X-Amz-Date=1&X-Amz-Signature=abc (refused)", "url: /a.pt (refused)"),
        ("'https://host.example/a?sv=1&sig=abc' is gone", "'https://host.example/a' is gone"),
        ("http://127.0.0.1:9000/a@b?page=2", "http://127.0.0.1:9000/a@b?page=2"),
    ],
)
def test_a_url_loses_its_login_and_signature_and_nothing_else(text, shown):
    assert hide_in_text(text) == shown


def test_the_command_line_prints_no_secret_in_an_error_warning_log_or_traceback():
    program = """
import logging, sys, warnings
from foundry_ext.cli import main

url = sys.argv[1]
main(["list", url])
warnings.warn(url)
logging.getLogger("foundry_ext.data").info(url)
logging.getLogger("a_library").error("%s", url)
raise OSError(url)
"""
    url = f"https://me:{SECRET}@host.example/a?X-Amz-Signature={SECRET}"
    printed = subprocess.run([sys.executable, "-c", program, url], capture_output=True, text=True).stderr
    assert SECRET not in printed
    assert printed.count("https://host.example/a") == 5


def test_text_beside_a_secret_is_stored_as_it_reads(tmp_path):
    texts = ("metadata.ask=why???", "metadata.script=\\${HOME} ${metadata.password}")
    stored = without_secrets(load(tmp_path, VALID, "metadata.password=hunter2", *texts))
    assert parse_config(stored).metadata == {"ask": "why???", "script": "${HOME} REDACTED"}
