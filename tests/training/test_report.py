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
