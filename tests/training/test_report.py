import csv
import json
import math

import pytest
import yaml
from PIL import Image

from foundry_ext import train
from foundry_ext.errors import ConfigError, DataError
from foundry_ext.training import report
from foundry_ext.training.run_log import RunLog
from tests.support.runs import read_metrics, step_metrics, tiny_config
from tests.support.scoring import command


def draw(folders, *arguments):
    return report.draw([RunLog.read(folder) for folder in folders], *arguments)


def write_run(folder, steps, ending=""):
    records = [
        {
            "step": n,
            "loss": 9 / n,
            "z_loss": 0.5,
            "grad_norm": 2,
            "lr": n / 100,
            "tokens": 80,
            "step_seconds": 4,
        }
        for n in range(1, steps + 1)
    ]
    records[1]["loss"] = None  # a skipped step
    records += [
        {"step": steps, "label": label, "eval_cross_entropy": value}
        for label, value in (("eval/a", 3.0), ("eval/b", 7.0))
    ]
    folder.mkdir(parents=True)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records) + ending)
    return folder


def curves(figure):
    return {
        axes.get_title("left"): [line.get_xydata().tolist() for line in axes.lines if len(line.get_xdata())]
        for axes in figure.axes
    }


@pytest.mark.slow
def test_each_panel_holds_its_figures(tmp_path):
    figure = draw([write_run(tmp_path / "run", 3, ending='{"step": 4, "lo')], tmp_path / "out" / "a.png")
    assert curves(figure) == {
        "Training loss": [[[1, 9], [3, 3]]],
        "Held-out cross-entropy": [[[3, 3]], [[3, 7]]],
        "z-loss": [[[1, 0.5], [2, 0.5], [3, 0.5]]],
        "Gradient norm, before clipping": [[[1, 2], [2, 2], [3, 2]]],
        "Learning rate": [[[1, 0.01], [2, 0.02], [3, 0.03]]],
        "Tokens per second": [[[1, 20], [2, 20], [3, 20]]],
    }
    assert Image.open(tmp_path / "out" / "a.png").format == "PNG"


@pytest.mark.slow
def test_runs_are_told_apart_and_long_ones_are_averaged(tmp_path):
    runs = [write_run(tmp_path / "small" / "run", 3), write_run(tmp_path / "large" / "run", 4000)]
    figure = draw(runs, tmp_path / "a.svg")
    assert [text.get_text() for text in figure.legends[0].texts] == ["small/run", "large/run"]
    short, every_step, averaged = curves(figure)["Learning rate"]
    assert (len(short), len(every_step), len(averaged)) == (3, 4000, 400)
    assert averaged[0] == pytest.approx([5.5, 0.055])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "metrics.jsonl: No such file"),
        ("", "has no steps yet"),
        ('{"step": 1}\nnonsense\n', "metrics.jsonl:2: not a JSON record"),
    ],
)
def test_what_is_not_a_run_is_named(tmp_path, text, message):
    if text is not None:
        (tmp_path / "metrics.jsonl").write_text(text)
    with pytest.raises(DataError, match=message):
        draw([tmp_path], tmp_path / "a.png")


def write_records(folder, records):
    folder.mkdir(parents=True)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("run_count", [1, 2])
def test_each_evaluator_has_a_line_of_its_own_for_each_of_its_metrics(tmp_path, run_count):
    labels = [f"eval/{number}" for number in range(12)]
    records = [
        {"step": step, "label": label, "eval_cross_entropy": number + step}
        for step in (1, 2)
        for number, label in enumerate(labels)
    ]
    records[-1] |= {"eval_exact_match": 0.25, "eval_Custom": -3}
    runs = [write_records(tmp_path / f"cost $5_$6 {number}", records) for number in range(run_count)]
    figure = draw(runs, tmp_path / "a.png")
    drawn = curves(figure)
    assert drawn["Held-out cross-entropy"] == [[[1, n + 1], [2, n + 2]] for n in range(12)] * run_count
    assert (drawn["Exact match"], drawn["Custom"]) == ([[[2, 0.25]]] * run_count, [[[2, -3]]] * run_count)

    def look(line):
        return line.get_color(), line.get_linestyle(), line.get_marker()

    lines = figure.axes[0].lines
    assert len(set(map(look, lines))) == 12 * run_count
    assert look(figure.axes[1].lines[0]) == look(lines[11])
    assert [text.get_text() for text in figure.legends[1].texts] == labels


@pytest.mark.slow
def test_loss_spikes_are_marked(tmp_path):
    records = [{"step": 1, "loss": 2}, {"step": 2, "loss": 9, "spike": "skip"}, {"step": 3, "loss": 2}]
    figure = draw([write_records(tmp_path / "run", records)], tmp_path / "a.png")
    assert figure.axes[0].collections[0].get_offsets().tolist() == [[2, 9]]


def test_a_long_file_is_sampled_and_keeps_its_spikes_and_evaluations(tmp_path, monkeypatch):
    monkeypatch.setattr("foundry_ext.training.run_log._MOST_BYTES_PARSED", 1000)
    records = [{"step": step, "loss": 5.0, "tokens": 7} for step in range(1, 301)]
    records[100:102] = (
        {"step": 101, "loss": 6.0, "tokens": 7, "spike": "warn"},
        {"step": 101, "eval_cross_entropy": 4.0},
    )
    write_records(tmp_path / "run", records)
    losses, held_out, *_ = draw([tmp_path / "run"], tmp_path / "report.png").axes
    assert 20 < len(losses.lines[0].get_xdata()) < 50
    assert losses.collections[0].get_offsets().tolist() == [[101, 6]]
    assert held_out.lines[0].get_xydata().tolist() == [[101, 4]]
    assert RunLog.read(tmp_path / "run").running_total("tokens")[-1].tolist() == [300, 2100]


def write_trial(folder, settings, held_out, parameters=1000):
    """A step and an evaluation for each held-out loss."""
    records = []
    for step, value in enumerate(held_out, start=1):
        records.append(
            {"step": step, "loss": value, "z_loss": 0, "tokens": 50, "flops": 3e9, "step_seconds": 2}
        )
        records.append({"step": step, "eval_cross_entropy": value, "eval_accuracy": value and 1 / value})
    write_records(folder, records)
    names = {"run_name": folder.name, "run_dir": str(folder), "seed": 1}
    (folder / "config.yaml").write_text(yaml.safe_dump(names | settings))
    (folder / "sizes.json").write_text(json.dumps({"parameters": parameters}))
    return folder


@pytest.fixture
def sweep(tmp_path):
    """Two widths at three rates. The wide model diverges at the highest, and the narrow one ends in NaN."""
    held_out = {
        (32, 0.001): [6, 5, 4.5],
        (32, 0.01): [6, 4, 4.25],
        (32, 0.1): [6, 7, None],
        (64, 0.001): [6, 5, 4.125],
        (64, 0.01): [6, 4, 3.5],
        (64, 0.1): [6, 90, 900],
    }
    runs = []
    for (width, rate), values in held_out.items():
        settings = {"optimizer": {"lr": rate}, "model": {"width": width, "heads": width // 16}}
        runs.append(write_trial(tmp_path / f"{width}-{rate}", settings, values, width * 1000))
    return runs


def test_the_table_has_what_differs_with_the_best_run_first(sweep, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(report, "draw", lambda *_: None)
    command("report", *sweep, "--csv", tmp_path / "table.csv")
    heading, best, *_ = (" ".join(line.split()) for line in capsys.readouterr().out.splitlines())
    assert heading == (
        "run model.heads model.width optimizer.lr parameters tokens flops time final loss "
        "best eval_cross_entropy at step"
    )
    assert best == "64-0.01 4 64 0.01 64k 150 9e+09 6s 3.5000 3.5000 3"
    rows = list(csv.DictReader((tmp_path / "table.csv").read_text().splitlines()))
    assert [row["run"] for row in rows] == ["64-0.01", "32-0.01", "64-0.001", "32-0.001", "32-0.1", "64-0.1"]
    assert [float(value) for value in list(rows[1].values())[1:]] == [
        2,
        32,
        0.01,
        32000,
        150,
        9e9,
        6,
        4.25,
        4,
        2,
    ]

    command("report", *sweep, "--metric", "eval_accuracy")
    assert capsys.readouterr().out.splitlines()[1].startswith("64-0.01 ")
    with pytest.raises(ConfigError, match="Did you mean 'eval_accuracy'"):
        command("report", *sweep, "--metric", "eval_acuracy")


@pytest.mark.slow
def test_a_sweep_is_drawn_on_axes_that_divergence_does_not_spoil(sweep, tmp_path):
    panels = {axes.get_title("left"): axes for axes in draw(sweep, tmp_path / "a.png", "tokens").axes}
    assert "z-loss" not in panels and "Learning rate" not in panels
    losses, finals = panels["Held-out cross-entropy"], panels["Held-out cross-entropy, at the end"]
    assert losses.lines[0].get_xydata().tolist() == [[50, 6], [100, 5], [150, 4.5]]
    assert 3 < losses.get_ylim()[0] < 3.5 and 7 < losses.get_ylim()[1] < 8
    assert [text.get_text() for text in losses.texts] == ["↑ 64-0.1"]
    narrow, narrow_lost, wide, wide_lost = (line.get_xydata().tolist() for line in finals.lines)
    assert (narrow, wide) == ([[0.001, 4.5], [0.01, 4.25]], [[0.001, 4.125], [0.01, 3.5]])
    assert narrow_lost == wide_lost == [[0.1, 1]] and finals.get_ylim()[1] < 5
    assert (finals.get_xlabel(), finals.get_xscale()) == ("optimizer.lr", "log")


@pytest.mark.slow
def test_many_runs_have_colours_of_their_own_and_three_settings_are_no_sweep(tmp_path):
    runs = [write_trial(tmp_path / str(n), {"a": n % 2, "b": n % 3, "c": n % 5}, [2]) for n in range(14)]
    figure = draw(runs, tmp_path / "a.png", "time")
    assert len({line.get_color() for line in figure.axes[0].lines}) == 14
    assert {axes.get_xlabel() for axes in figure.axes} == {"seconds"}


@pytest.mark.slow
def test_a_real_run_has_its_size_and_flops_and_an_older_one_says_what_it_lacks(tmp_path):
    model = train(tiny_config("llama", tmp_path, train_loader__dataset__eval_fraction=0.1)).state.model
    run, older = tmp_path / "run", write_run(tmp_path / "older", 3)
    command("report", run, older, "--csv", tmp_path / "a.csv", "--output", tmp_path / "a.png")
    rows = {row["run"]: row for row in csv.DictReader((tmp_path / "a.csv").read_text().splitlines())}
    assert int(rows["run"]["parameters"]) == sum(parameter.numel() for parameter in model.parameters())
    assert float(rows["run"]["flops"]) == 4 * 8 * sum(model.flops_by_part(32, 32).values())
    assert float(rows["run"]["seconds"]) == pytest.approx(math.fsum(step_metrics(run, "step_seconds")))
    assert float(rows["run"]["best eval_cross_entropy"]) == read_metrics(run)[-1]["eval_cross_entropy"]
    assert (rows["older"]["parameters"], rows["older"]["best eval_cross_entropy"]) == ("", "5.0")
    with pytest.raises(DataError, match="older has no record of its FLOPs"):
        draw([run, older], tmp_path / "a.png", "flops")
