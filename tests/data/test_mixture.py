import itertools
import json
import random

import numpy as np
import pytest

from foundry_ext import train
from foundry_ext.cli import main
from foundry_ext.data.mixture import Interleaving
from foundry_ext.errors import ConfigError
from tests.support.runs import read_metrics, step_metrics, tiny_config
from tests.support.texts import FIRST_WORD, loader_of, numbered, same_rows, stacked

COOL_DOWN = [{"start": "0.8dur", "proportions": {"web": 0.25, "code": 0.75}}]
FIRST_OF_CODE = FIRST_WORD + 8000


@pytest.fixture
def dataset(tmp_path):
    """1,000 rows of web and 100 of code, told apart by their first tokens."""
    (tmp_path / "web.txt").write_text(numbered(0, 8000))
    (tmp_path / "code.jsonl").write_text(json.dumps({"content": numbered(8000, 8800)}), "utf-16")
    streams = {
        "web": {"path": str(tmp_path / "web.txt"), "proportion": 0.7},
        "code": {"path": str(tmp_path / "code.jsonl"), "text_field": "content", "proportion": 0.3},
    }
    return {"streams": streams, "max_seq_len": 8}


def test_interleaving_is_even_and_counts_each_streams_draws_in_order():
    rng = random.Random(0)
    for _ in range(30):
        weights = [rng.choice([0, 1, 7, 100]) for _ in range(rng.randint(0, 8))] + [rng.randint(1, 50)]
        rng.shuffle(weights)
        interleaving, counts = Interleaving(weights), [0] * len(weights)
        located = zip(*interleaving.locate(np.arange(sum(weights))), strict=True)
        for position, (stream, earlier) in enumerate(located):
            assert interleaving.counts(position) == counts
            assert np.abs(np.array(weights) * position / sum(weights) - counts).max() < 4
            assert earlier == counts[stream]
            counts[stream] += 1
        assert counts == weights


def test_interleaving_is_exact_far_into_a_run():
    rng = random.Random(0)
    interleaving = Interleaving([rng.randrange(10**9) for _ in range(100)])
    positions = [rng.randrange(10**13) for _ in range(100)]
    for position, stream, earlier in zip(positions, *interleaving.locate(np.array(positions)), strict=True):
        counts = [interleaving.counts(position + step)[stream] for step in (0, 1)]  # in Python's integers
        assert counts == [earlier, earlier + 1]


def test_phases_change_the_shares_and_no_row_repeats_before_its_stream_ends(dataset):
    loader = loader_of({**dataset, "phases": COOL_DOWN, "epoch_size": 330}, 20, max_duration="50ba")
    batches = itertools.islice(itertools.chain(loader, loader, loader, loader), 50)
    starts = stacked(batches)["input_ids"][:, 0].numpy()
    is_code = starts >= FIRST_OF_CODE
    assert (is_code[:800].mean(), is_code[800:].mean()) == pytest.approx((0.3, 0.75), abs=0.002)
    assert len(set(starts[~is_code])) == (~is_code).sum()
    passes = starts[is_code][:300].reshape(3, 100)
    assert all(len(set(each)) == 100 for each in passes) and (passes[0] != passes[1]).mean() > 0.9
    assert "801 tokens, 39.0% of the rows, 3.90 passes" in loader.summary[0]


@pytest.mark.parametrize("objective", [{}, {"mixture": {"preset": "ul2"}, "is_encoder_decoder": True}])
def test_batches_depend_only_on_the_position(dataset, objective):
    dataset |= {"phases": [{"start": "3ba", "proportions": {"code": 1}}], "max_seq_len": 64}
    whole = loader_of(dataset, 8, **objective)
    epochs = [stacked(whole), stacked(whole)]
    dataset["streams"] = dict(reversed(dataset["streams"].items()))
    for epoch in range(2):
        ranks = [loader_of(dataset, 4, data_rank=rank, data_size=2, **objective) for rank in range(2)]
        for each in ranks:
            each.seek(epoch, 16)
        resumed = stacked(batch for step in zip(*ranks, strict=True) for batch in step)
        assert same_rows(resumed, {name: rows[16:] for name, rows in epochs[epoch].items()})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"phases": [{"start": "1ba", "proportions": {"cod": 1}}]}, "Did you mean 'code'"),
        ({"phases": [{"start": "1h", "proportions": {"code": 1}}]}, "a place in the run"),
        ({"phases": [*COOL_DOWN, {"start": "1ba", "proportions": {"web": 1}}]}, "in order"),
        ({"streams": {"a": {"path": "a", "split": "train"}}}, "`split` applies only"),
        ({"streams": {"a": {"path": "a", "hf_name": "b"}}}, "exactly one of"),
    ],
)
def test_mistakes_are_named(dataset, changes, message):
    with pytest.raises(ConfigError, match=message):
        loader_of(dataset | changes, max_duration="10ba")


@pytest.mark.slow
def test_check_and_the_header_describe_the_streams_and_each_has_its_own_loss(tmp_path, dataset, capsys):
    dataset |= {"phases": COOL_DOWN, "eval_fraction": 0.1, "max_seq_len": 32}
    config = tiny_config("llama", tmp_path, train_loader__dataset=dataset, max_duration="5ba")
    config["eval_subset_num_batches"] = 1
    (tmp_path / "run.yaml").write_text(json.dumps(config))
    assert not main(["check", str(tmp_path / "run.yaml")])
    train(config)
    assert capsys.readouterr().out.count("code.jsonl, 4,320 tokens, 37.5% of the rows, 0.11 passes") == 2
    losses = {
        each["label"]: each["eval_cross_entropy"]
        for each in read_metrics(tmp_path / "run")
        if "label" in each
    }
    assert len(set(losses.values())) == 2 and {label.rpartition("/")[2] for label in losses} == {
        "web",
        "code",
    }


@pytest.mark.slow
def test_a_run_resumes_in_a_phase_and_can_branch_into_one(tmp_path, dataset):
    def losses(name, steps, start, **changes):
        phases = start and [{"start": start, "proportions": {"code": 1}}]
        changes |= {"run_dir": str(tmp_path / name), "max_duration": f"{steps}ba", "save_interval": "1ba"}
        config = tiny_config("llama", tmp_path, train_loader__dataset=dataset | {"phases": phases}, **changes)
        train(config).close()
        return step_metrics(tmp_path / name, "loss")

    whole = losses("whole", 4, "0.5dur")
    losses("resumed", 3, "2ba"), losses("trunk", 1, None)
    assert losses("resumed", 4, "2ba") == whole
    assert losses("branch", 4, "2ba", load_path=str(tmp_path / "trunk")) == whole[1:]
    longer = losses("longer", 6, "2ba")
    losses("whole", 5, "0.5dur")  # Its phase began at step 2, which only its checkpoints now know.
    assert losses("whole", 6, "0.5dur") == longer


@pytest.mark.parametrize(("steps_done", "steps", "start"), [(9, 20, 8), (5, 20, 16), (7, 8, 7), (7, 7, 7)])
def test_a_new_duration_moves_only_a_phase_that_is_still_to_come(dataset, steps_done, steps, start):
    dataset["phases"] = COOL_DOWN
    earlier = {"max_duration": "10ba", "train_loader": {"dataset": dataset}}
    for saved in (loader_of(dataset, max_duration="10ba").schedule.phase_starts, None):
        schedule = loader_of(dataset, max_duration=f"{steps}ba").schedule
        schedule.resume(4 * steps_done, saved, earlier)
        assert schedule.phase_starts == {"0.8dur": 4 * start}
