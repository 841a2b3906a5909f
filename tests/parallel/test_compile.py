import copy
import shutil

import pytest
import torch
from torch import nn

from foundry_ext.config import parse_config
from foundry_ext.config.placement import place_run
from foundry_ext.errors import ConfigError
from foundry_ext.parallel.compile import compile_block, usable_compile_config
from foundry_ext.parallel.start import find_devices, start_runtime
from foundry_ext.training.run import train
from tests.support.runs import step_metrics, tiny_config


class Block(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, hidden, cache=None, past_key_values=None):
        return self.linear(hidden).tanh()


@pytest.fixture
def graphs():
    """A backend that notes the inputs of every graph that it is given."""
    seen = []

    def backend(graph, inputs):
        seen.append(inputs)
        return graph.forward

    torch._dynamo.reset()
    return seen, {"backend": backend, "fullgraph": True}


def test_like_blocks_share_a_graph_and_unlike_ones_get_their_own_static_one(graphs):
    seen, options = graphs
    for width in range(2, 12):  # more kinds than Dynamo allows one function
        for block in (Block(width), Block(width)):
            hidden, keys = torch.randn(width, width), list(block.state_dict())
            expected = block(hidden)
            compile_block(block, options)
            assert torch.equal(block(hidden), expected) and list(block.state_dict()) == keys
    assert len(seen) == 10
    assert not any(isinstance(value, torch.SymInt) for inputs in seen for value in inputs)


def test_a_deep_copy_runs_its_own_weights(graphs):
    block = Block()
    compile_block(block, graphs[1])
    twin = copy.deepcopy(block)
    nn.init.zeros_(twin.linear.weight), nn.init.zeros_(twin.linear.bias)
    assert block(torch.ones(4)).any() and not twin(torch.ones(4)).any()


def test_generation_with_a_cache_is_not_compiled(graphs):
    seen, options = graphs
    block = Block()
    compile_block(block, options)
    block(torch.ones(4), cache=object())
    block(torch.ones(4), past_key_values=object())
    assert not seen


def test_without_a_compiler_or_on_xla_it_says_so_and_runs_eagerly(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert usable_compile_config(None, "cpu") is None
    assert usable_compile_config({"backend": "aot_eager"}, "cpu") == {"backend": "aot_eager"}
    with pytest.warns(UserWarning, match=r"needs a C\+\+ compiler"):
        assert usable_compile_config({}, "cpu") is None
    with pytest.warns(UserWarning, match="no effect on XLA"):
        assert usable_compile_config({"dynamic": False}, "xla") is None
    monkeypatch.setattr("sysconfig.get_path", lambda *_: "no-such-folder")
    with pytest.warns(UserWarning, match="needs the header Python.h"):
        assert usable_compile_config({}, "cuda") is None


@pytest.mark.xla
def test_importing_torch_xla_leaves_lengths_dynamic_in_a_run_on_other_devices(tmp_path, monkeypatch):
    import torch_xla  # noqa: F401

    monkeypatch.setattr("torch._dynamo.config.automatic_dynamic_shapes", False)  # as a first import leaves it
    config = parse_config(tiny_config("llama", tmp_path))
    start_runtime(config, place_run(config, find_devices(config)))
    graphs = []
    compiled = torch.compile(Block(), backend=lambda graph, _: graphs.append(graph) or graph)
    for length in range(2, 22):
        compiled(torch.ones(length, 4))
    assert len(graphs) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fulgraph": True}, "Did you mean 'fullgraph'"),
        ({"mode": "fastest"}, "max-autotune"),
        ({"backend": "nope"}, "nope"),
        ({"options": {"nope": 1}}, "nope"),
    ],
)
def test_bad_options_are_refused_before_anything_is_compiled(options, message):
    with pytest.raises(ConfigError, match=message):
        usable_compile_config(options, "cpu")


def assert_same_run(family, tmp_path, compile_config, **changes):
    train(tiny_config(family, tmp_path, run_dir=str(tmp_path / "eager"), **changes))
    train(tiny_config(family, tmp_path, compile_config=compile_config, **changes))
    for key in ("loss", "grad_norm"):
        expected = step_metrics(tmp_path / "eager", key)
        assert step_metrics(tmp_path / "run", key) == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "recompute", "kinds"), [("t5", False, 2), ("llama", True, 1), ("gemma", False, 2)]
)
def test_a_run_has_one_unbroken_graph_for_each_kind_of_block(family, recompute, kinds, tmp_path):
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    options = {"backend": "aot_eager", "fullgraph": True}
    assert_same_run(family, tmp_path, options, activation_checkpointing=recompute)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == kinds


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_inductor_gives_the_eager_run_and_the_next_run_finds_its_work_in_the_cache(tmp_path):
    counters = torch._dynamo.utils.counters
    assert_same_run("llama", tmp_path, {})
    torch._dynamo.reset()
    counters.clear()
    train(tiny_config("llama", tmp_path, compile_config={}, run_dir=str(tmp_path / "again")))
    assert counters["inductor"]["fxgraph_cache_hit"] > 0 == counters["inductor"]["fxgraph_cache_miss"]
