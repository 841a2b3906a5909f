import json

import pytest
from PIL import Image

from foundry_ext.errors import DataError
from foundry_ext.training.report import draw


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

    lines = figure.axes[1].lines
    assert len(set(map(look, lines))) == 12 * run_count
    assert look(figure.axes[6].lines[0]) == look(lines[11])
    assert [text.get_text() for text in figure.legends[1].texts] == labels


@pytest.mark.slow
def test_loss_spikes_are_marked(tmp_path):
    records = [{"step": 1, "loss": 2}, {"step": 2, "loss": 9, "spike": "skip"}, {"step": 3, "loss": 2}]
    figure = draw([write_records(tmp_path / "run", records)], tmp_path / "a.png")
    assert figure.axes[0].collections[0].get_offsets().tolist() == [[2, 9]]


def test_a_long_file_is_sampled_and_keeps_its_spikes_and_evaluations(tmp_path, monkeypatch):
    monkeypatch.setattr("foundry_ext.training.report._MOST_BYTES_PARSED", 1000)
    records = [{"step": step, "loss": 5.0} for step in range(1, 301)]
    records[100:102] = {"step": 101, "loss": 9.0, "spike": "warn"}, {"step": 101, "eval_cross_entropy": 4.0}
    write_records(tmp_path / "run", records)
    losses, held_out, *_ = draw([tmp_path / "run"], tmp_path / "report.png").axes
    assert 20 < len(losses.lines[0].get_xdata()) < 50
    assert losses.collections[0].get_offsets().tolist() == [[101, 9]]
    assert held_out.lines[0].get_xydata().tolist() == [[101, 4]]
