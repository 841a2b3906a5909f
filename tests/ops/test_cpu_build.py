import shlex
import shutil

import pytest
import torch

from foundry_ext.ops import cpu_build
from foundry_ext.ops.attention import cpu as attention_cpu
from foundry_ext.ops.attention.dispatch import attention
from tests.support.attention import assert_matches_reference, random_call


@pytest.fixture
def kernels(tmp_path, monkeypatch):
    """An empty cache folder."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(attention_cpu, "cpu_library", cpu_build.cpu_library.__wrapped__)
    return tmp_path / "foundry_ext" / "kernels"


@pytest.fixture
def quick_compiler(tmp_path, monkeypatch):
    """Builds a one-line library in place of the kernel."""
    (tmp_path / "stand_in.c").write_text("int answer(void) { return 42; }")
    script = f'for last; do :; done; {shutil.which("gcc")} -shared -fPIC {tmp_path}/stand_in.c -o "$last"'
    monkeypatch.setenv("CXX", shlex.join(["sh", "-c", script, "compiler"]))


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_working_compiler_attention_says_so_and_is_still_right(compiler, kernels, monkeypatch):
    monkeypatch.setenv("CXX", compiler)
    with pytest.warns(UserWarning, match=rf"could not be built.*{compiler}.*Install g\+\+"):
        assert_matches_reference(attention, *random_call(0, torch.float64), 1e-10)
    assert not list(kernels.iterdir())


def test_a_library_is_built_once_for_each_instruction_set(kernels, quick_compiler, monkeypatch):
    cpu_build.build_library("AVX2")
    monkeypatch.setenv("CXX", "false")
    assert cpu_build.build_library("AVX2").answer() == 42
    assert len(list(kernels.iterdir())) == 1
    with pytest.raises(cpu_build.subprocess.CalledProcessError):
        cpu_build.build_library("DEFAULT")


@pytest.mark.parametrize("share_left", [0, 0.3, 0.9])
def test_a_truncated_library_is_built_again(kernels, quick_compiler, share_left):
    cpu_build.build_library("DEFAULT")
    (library,) = kernels.iterdir()
    whole = library.read_bytes()
    library.unlink()
    library.write_bytes(whole[: int(len(whole) * share_left)])
    assert cpu_build.build_library("DEFAULT").answer() == 42
    assert [path.stat().st_size for path in kernels.iterdir()] == [len(whole)]


def test_a_cache_folder_that_cannot_be_made_costs_only_the_caching(kernels, quick_compiler):
    kernels.parent.write_text("a file is in the way")
    assert cpu_build.build_library("DEFAULT").answer() == 42


@pytest.mark.slow
@pytest.mark.parametrize("capability", ["AVX2", "DEFAULT"])
def test_narrower_vectors_give_the_same_results(capability, monkeypatch):
    if capability == "AVX2" and torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("AVX2 is what the other tests ran, or is missing")
    library = cpu_build.build_library(capability)
    monkeypatch.setattr(attention_cpu, "cpu_library", lambda: library)
    for seed in range(20):
        assert_matches_reference(attention_cpu.cpu_attention, *random_call(seed, torch.float32), 2e-5)
