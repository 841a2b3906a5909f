import codecs

import pytest
import yaml
from omegaconf import OmegaConf

from foundry_ext.config import load_config, parse_config
from foundry_ext.errors import ConfigError
from tests.support.configs import VALID, load, mistakes

LAST = VALID.count("\n")


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + VALID.encode(),
        VALID.replace("\n", "\r\n").encode(),
        VALID.encode("utf-16"),
        codecs.BOM_UTF16_BE + VALID.encode("utf-16-be"),
        f"---\n{VALID}...\n",
        VALID.replace("0.0003", "3e-4"),
        VALID.replace("0.0003", "'3e-4'"),
        VALID.replace("1.0e-4", '"1E-4"'),
        VALID.replace("size: 1000", "size: 1_000"),
        VALID.replace("size: 1000", "size: '1_000'"),
        VALID.replace("size: 1000", "size: 1e3"),
        VALID.replace("length: 64", "length: '64'").replace("variables:", "variables:\n  unused: 0"),
        VALID.replace("true", "True"),
        VALID.replace("true", "'true'"),
        VALID.replace("true", "yes"),
        VALID.replace("10ba", "10 BA"),
    ],
    ids=range(16),
)
def test_other_ways_to_save_or_spell_give_the_same_config(tmp_path, saved):
    config, expected = load(tmp_path, saved).to_dict(), load(tmp_path).to_dict()
    del config["variables"], expected["variables"]
    assert repr(config) == repr(expected)  # repr tells 64 from '64' and 64.0


def test_values_are_read_as_foundry_reads_them(tmp_path):
    block = """\
metadata:
  base: &base {a: 1e-3, b: 2024-01-01, c: [on, ~, 0x10, .5, -1_0, 1.e3, '7']}
  merged: {<<: [{a: 5}, *base], b: '${..base.c[2]}-${max_seq_len}'}
  block: ${metadata.base}
  plain: \\${not_a_key}
"""
    expected = OmegaConf.to_container(OmegaConf.create(VALID + block), resolve=True)["metadata"]
    assert repr(load(tmp_path, VALID + block).metadata["base"]) == repr(expected["base"])
    assert load(tmp_path, VALID + block).metadata == expected


def test_home_folders_are_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    text = VALID.replace("builtin:python-docs", "[~/corpus]") + "run_dir: ~/runs/a\nrun_name: ~about\n"
    load(tmp_path, text)
    config = load_config("~/run.yaml")
    assert config.run_dir == f"{tmp_path}/runs/a"
    assert config.train_loader["dataset"]["path"] == [f"{tmp_path}/corpus"]
    assert config.run_name == "~about"


def laughs(reference, levels=12):
    lines = [f"  v{n}: {reference(n - 1)}" for n in range(1, levels)]
    return VALID + "metadata:\n  v0: &v0 ha\n" + "\n".join(lines)


BROKEN = {
    "tab": (VALID.replace("  flavor", "\tflavor"), "run.yaml:5: indented with a tab"),
    "pasted": (VALID.replace("flavor: ", "flavor:\u00a0"), "run.yaml:5: has a non-breaking space"),
    "pasted, and still YAML": (VALID.replace("length: ", "length:\u00a0"), "run.yaml:2: has a non-breaking"),
    "pasted indentation": (VALID.replace("  flavor", "\u00a0 flavor"), "run.yaml:5: has a non-breaking"),
    "duplicate": (
        VALID.replace("  lr: 0.0003", "  lr: 0.0003\n  lr: 1"),
        "run.yaml:18: optimizer.lr: duplicate key, first set on line 17",
    ),
    "empty": ("", "run.yaml: the file is empty"),
    "comments": ("# later\n", "run.yaml: the file is empty"),
    "list": ("- a\n", "but found a list"),
    "prose": ("hello", "but found plain text"),
    "indentation": (VALID.replace("  flavor", "   flavor"), "run.yaml:5: not valid YAML"),
    "open quote": (VALID + "run_name: 'a\nseed: 1\n", f"that began on line {LAST + 1}"),
    "two documents": (f"{VALID}---\nseed: 1\n", f"run.yaml:{LAST + 1}: `---` starts a second document"),
    "latin-1": ((VALID + "# café\n").encode("latin-1"), f"run.yaml:{LAST + 1}: 0xe9 isn't UTF-8"),
    "binary": (b"a: 1\nb: \x00\n", "run.yaml:2: 0x00 isn't UTF-8 text"),
    "unmarked UTF-16": (VALID.encode("utf-16-be"), "Save the file as UTF-8"),
    "UTF-32": (VALID.encode("utf-32"), "Save the file as UTF-8"),
    "python tag": (VALID + "seed: !!python/object/apply:os.getpid []\n", "isn't supported"),
    "large": (VALID + "#" * 1_000_000, "limit of 1,000,000 bytes"),
    "deep": ("a: " + "[" * 100 + "]" * 100, "limit of 40 levels"),
    "alias loop": (VALID + "metadata: &a {b: *a}\n", "Check that no block holds itself"),
    "aliases": (laughs(lambda n: f"&v{n + 1} [{f'*v{n}, ' * 9}]"), "limit of 20,000 values"),
    "references": (laughs(lambda n: f"${{.v{n}}}" * 9), "limit of 20,000 values"),
    "block references": (laughs(lambda n: [f"${{metadata.v{n}}}"] * 9), "limit of 20,000 values"),
    "merges": (
        laughs(lambda n: f"&v{n + 1} {{<<: [{f'*v{n}, ' * 9}]}}").replace("ha\n", "{a: 1}\n"),
        "20,000 values",
    ),
    "long alias": (
        VALID + f"metadata: {{a: &a {'x' * 100_000}, b: [{'*a, ' * 20}]}}",
        "1,000,000 characters",
    ),
    "select": (laughs(lambda n: f"${{oc.select:metadata.v{n}}}" * 9), "limit of 20,000 values"),
    "decode": (laughs(lambda n: "${oc.decode:'" + f"\\${{.v{n}}}" * 9 + "'}"), "limit of 20,000 values"),
    "create": (laughs(lambda n: "${oc.create:[" + ",".join([f"${{.v{n}}}"] * 9) + "]}"), "20,000 values"),
    "dict values": (
        laughs(lambda n: dict.fromkeys("abcdefghi", f"${{oc.dict.values:metadata.v{n}}}")).replace(
            "ha\n", "{a: 1}\n"
        ),
        "limit of 20,000 values",
    ),
    "computed names": (laughs(lambda n: f"${{${{.name}}.v{n}}}" * 9) + "\n  name: metadata", "20,000 values"),
    "nested references": (VALID + f"run_name: {'${' * 500}a{'}' * 500}", "limit of 100 ${...}"),
    "references ahead": (
        VALID
        + "metadata:\n"
        + "".join(f"  v{n}: {f'${{.v{n + 1}}}' * 9}\n" for n in range(12))
        + "  v12: ha",
        "limit of 20,000 values",
    ),
    "blocks in a circle": (VALID + "metadata: {a: ['${metadata.b}'], b: ['${metadata.a}']}", "holds itself"),
    "select in a circle": (VALID + "seed: ${oc.select:seed}\n", "leads back to itself"),
    "made by a resolver": (VALID + "run_name: ${oc.decode:'\\${a}-\\${b}'}\n", "run_name: ${a} refers"),
    "wrong tag": (VALID + "seed: !!int many\n", f"run.yaml:{LAST + 1}: can't be read as"),
    "no such key": (
        VALID + "seed: ${length}\n",
        f"run.yaml:{LAST + 1}: seed: ${{length}} refers to a key that isn't set. "
        "Did you mean 'variables.length'?",
    ),
    "cause only": (
        VALID.replace("64", "${variables.size}"),
        "run.yaml:2: variables.length: ${variables.size}",
    ),
    "placeholder": (VALID.replace("64", "???"), "pass variables.length=VALUE"),
    "circle": (VALID + "seed: ${seed}\n", "leads back to itself"),
    "unclosed": (VALID + "run_name: ${seed\n", "run_name: has a malformed ${...}"),
    "environment": (VALID + "run_name: ${oc.env:NO_SUCH_VARIABLE}\n", "'NO_SUCH_VARIABLE' not found"),
    "resolver": (VALID + "seed: ${eval:1}\n", "seed: ${eval:1} can't be resolved"),
}


@pytest.mark.parametrize("case", BROKEN)
def test_a_broken_file_gets_one_clear_message(tmp_path, case):
    text, expected = BROKEN[case]
    (message,) = mistakes(tmp_path, text)
    assert expected in message


def test_thousands_of_references_resolve(tmp_path):
    lines = "".join(f"  k{n}: {n}-${{variables.length}}\n" for n in range(9000))
    assert load(tmp_path, f"{VALID}metadata:\n{lines}").metadata == {f"k{n}": f"{n}-64" for n in range(9000)}


@pytest.mark.parametrize(("line", "count"), [("k{0}: ${{absent{0}}}\n", 1000), ("k{0}: 1\n", 19_000)])
def test_checking_stops_after_25_mistakes(tmp_path, line, count):
    with pytest.raises(ConfigError, match=f"^More than 25 mistakes.*\n.*run.yaml:{LAST + 1}: k0: ") as caught:
        load(tmp_path, VALID + "".join(map(line.format, range(count))))
    assert len(str(caught.value).splitlines()) == 26


def test_the_limits_hold_for_overrides_and_mappings(tmp_path):
    repeats = {f"v{n + 1}": f"${{oc.select:metadata.v{n}}}" * 9 for n in range(11)} | {"v0": "ha"}
    with pytest.raises(ConfigError, match="limit of 20,000 values"):
        load(tmp_path, VALID, *(f"metadata.{name}={text}" for name, text in repeats.items()))
    with pytest.raises(ConfigError, match="limit of 40 levels"):
        load(tmp_path, VALID, "metadata" + ".a" * 2000 + "=1")
    for metadata in (repeats, {"many": list(range(20_000))}):
        with pytest.raises(ConfigError, match="limit of 20,000 values"):
            parse_config(yaml.safe_load(VALID) | {"metadata": metadata})


def test_a_missing_file_names_its_neighbour(tmp_path):
    load(tmp_path)
    with pytest.raises(ConfigError, match=r"no such file. Did you mean '.*/run.yaml'"):
        load_config(tmp_path / "run.yml")
    with pytest.raises(ConfigError, match="Is a directory"):
        load_config(tmp_path)
