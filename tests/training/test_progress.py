import io
import re
from types import SimpleNamespace

import pytest
from composer import Time, Timestamp

from foundry_ext import train
from foundry_ext.training import progress
from foundry_ext.training.progress import Progress
from tests.support.runs import tiny_config


class Terminal(io.StringIO):
    def isatty(self):
        return True


def play(monkeypatch, stream, seconds, peak_flops=None, max_duration="100ba", **more):
    """Steps of 1,000 tokens and 10¹² FLOPs that take these times, on a clock of our own."""
    monkeypatch.setattr("sys.stdout", stream)
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    state = SimpleNamespace(max_duration=Time.from_timestring(max_duration), timestamp=Timestamp(), **more)
    state.when_read = lambda call: call()
    logger = SimpleNamespace(destinations=())
    shown = Progress({"Model": "tiny", "Devices": "CPU"}, peak_flops)
    shown.init(state, logger)
    shown.fit_start(state, logger)
    for step, taken in enumerate(seconds, start=1):
        clock.now += taken
        state.timestamp = state.timestamp.to_next_batch()
        state.step_record, state.step_flops = {"loss": 8 / step, "tokens": 1000, "step_seconds": taken}, 1e12
        shown.batch_end(state, logger)
        shown.batch_checkpoint(state, logger)
    shown.fit_end(state, logger)
    return stream.getvalue()


def test_a_file_gets_plain_lines_whose_rates_leave_the_first_step_out(monkeypatch):
    assert play(monkeypatch, io.StringIO(), [50] + [2] * 5, peak_flops=2e12).splitlines() == [
        "Model    tiny",
        "Devices  CPU",
        "step 1/100  loss 8.0000  20 tokens/s  1.0% of peak",
        "step 6/100  loss 1.3333  500 tokens/s  25.0% of peak  3m 08s left",
    ]


def test_a_later_compilation_does_not_lower_the_rate(monkeypatch):
    last = play(monkeypatch, io.StringIO(), [50, 30, 2, 2, 2, 2, 2]).splitlines()[-1]
    assert last.startswith("step 7/100") and " 500 tokens/s" in last


def test_the_header_tells_of_overrides_and_of_what_is_trained(tmp_path, capsys, recwarn):
    pytest.importorskip("peft")
    model = {
        "model__config_overrides": {"num_hidden_layers": 1},
        "model__peft_config": {"peft_type": "LORA", "r": 2, "target_modules": ["q_proj"]},
    }
    width = train(tiny_config("llama", tmp_path, max_duration="1ba", **model)).state.model.config.hidden_size
    header = capsys.readouterr().out.splitlines()[0]
    assert "debug (changed to num_hidden_layers=1)" in header
    assert header.endswith(f"of which {2 * 2 * width} are trained")
    assert not [warning for warning in recwarn if "warmup" in str(warning.message)]


def test_a_terminal_gets_one_bar(monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    *header, bar = play(monkeypatch, Terminal(), [2] * 50).rstrip("\n").split("\n")
    assert len(header) == 2
    last_drawn = bar.rpartition("\r")[2]
    assert re.match(
        r" 50%\|.+\| step 50/100  loss 0.1600  500 tokens/s  500 GFLOP/s  1m 40s left", last_drawn
    )


def test_a_run_of_one_epoch_knows_its_time_left(monkeypatch):
    lines = play(monkeypatch, io.StringIO(), [10] * 3, max_duration="1ep", dataloader_len=5)
    assert lines.splitlines()[-1].endswith("20s left")


def test_other_ranks_are_silent(monkeypatch):
    monkeypatch.setattr(progress.dist, "get_global_rank", lambda: 1)
    assert play(monkeypatch, Terminal(), [20] * 2) == ""
