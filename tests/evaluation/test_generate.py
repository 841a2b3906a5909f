"""`foundry-ext generate`, and the decoding under it."""

from dataclasses import replace

import pytest
import torch
from transformers import ByT5Tokenizer, GenerationConfig, T5Config, T5ForConditionalGeneration

from foundry_ext import train
from foundry_ext.commands.saved_model import open_model
from foundry_ext.commands.terminal import printable
from foundry_ext.errors import ConfigError
from foundry_ext.evaluation.answers import Pair, answer_prompts
from foundry_ext.evaluation.decoding import Decoder
from foundry_ext.parallel.ranks import Ranks
from foundry_ext.parallel.start import start_runtime
from tests.support.runs import tiny_config
from tests.support.scoring import command, plain_model
from tests.support.stand_ins import TINY_SIZES, saved_model
from tests.support.tokenizers import tiny_tokenizer

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def lively_model(folder, family, **settings):
    """Large weights make each token depend on all those before it."""
    folder = saved_model(folder, family)
    model = plain_model(folder).float()
    model.config.update(settings)
    if family == "gpt2":  # its table of positions has the limit's size
        model = type(model)(model.config)
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and "embed" not in name and "shared" not in name:
            torch.nn.init.normal_(parameter, std=0.4)
    model.save_pretrained(folder)
    return folder


def greedy(model, prompt, count):
    """One whole forward pass for each token."""
    made = []
    while len(made) < count and 1 not in made:
        if model.config.is_encoder_decoder:
            inputs = {"input_ids": torch.tensor([prompt]), "decoder_input_ids": torch.tensor([[0, *made]])}
        else:
            inputs = {"input_ids": torch.tensor([prompt + made])}
        made.append(model(**inputs, use_cache=False).logits[0, -1].argmax().item())
    return made


def opened(folder):
    with open_model(str(folder), False) as saved:
        run = saved.resolve("cpu", None, to_generate=True)
        runtime, model = start_runtime(run.config, run.placement), saved.build(run)
        runtime.materialise(model, model)
    return model, runtime


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = lively_model(tmp_path_factory.mktemp("published"), "llama")
    preferences = {"do_sample": True, "temperature": 3.0, "num_beams": 3, "repetition_penalty": 9.0}
    GenerationConfig(**preferences, suppress_tokens=list(range(3, 300))).save_pretrained(folder)
    return folder


@pytest.fixture
def generated(capsys):
    def generate(*words):
        capsys.readouterr()
        command("generate", *words)
        return capsys.readouterr().out

    return generate


@pytest.mark.parametrize("family", ["t5", "llama", "gemma2", "gemma3_text"])
def test_a_padded_batch_is_decoded_as_each_prompt_alone(tmp_path, family):
    folder = lively_model(tmp_path, family, **({"sliding_window": 6} if "gemma" in family else {}))
    prompts = [list(range(40, 40 + length)) for length in (9, 2, 5)]
    expected = [greedy(plain_model(folder), prompt, 8) for prompt in prompts]
    decoder = Decoder(*opened(folder), {1})
    assert decoder.generate_without_cache(prompts, 8, widths=(64, 64)) == expected
    assert decoder.generate(prompts, 8) == expected
    assert [decoder.generate([prompt], 8)[0] for prompt in prompts] == expected


def searched(model, prompt, count, ends):
    """Plain transformers' beam search, on one prompt."""
    settings = {"num_beams": 3, "max_new_tokens": count, "eos_token_id": ends, "pad_token_id": 0}
    made = model.generate(torch.tensor([prompt]), **settings)[0].tolist()
    return made[1 if model.config.is_encoder_decoder else len(prompt) :]


@pytest.mark.parametrize("family", ["t5", "llama"])
def test_beam_search_gives_plain_transformers_answers(tmp_path, generated, family):
    folder = lively_model(tmp_path, family)
    model, ends = plain_model(folder), [1, *range(100, 140)]
    prompts = [list(range(40 + length, 40 + 2 * length)) for length in (9, 2, 5, 3, 7)]
    expected = [searched(model, prompt, 8, ends) for prompt in prompts]
    decoder = Decoder(*opened(folder), set(ends), num_beams=3)
    assert decoder.generate(prompts, 8) == expected != replace(decoder, num_beams=1).generate(prompts, 8)
    assert decoder.generate_without_cache(prompts, 8, widths=(64, 64)) == expected

    tokenizer = tiny_tokenizer()
    answer = searched(model, tokenizer.encode("the red" + "</s>" * (family == "t5")), 6, [1])
    printed = generated(folder, "the red", "--num_beams", 3, "--max_new_tokens", 6)
    assert printed.strip().endswith(printable(tokenizer.decode(answer)).strip())


def test_decoding_leaves_the_models_generation_config_for_its_export(llama):
    model, runtime = opened(llama)
    Decoder(model, runtime, {1}).generate([[40]], 2)
    assert model.model.generation_config.repetition_penalty == 9.0


@pytest.mark.parametrize("has_cache", [True, False])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_prompt_near_the_position_limit_cuts_no_other_answer(tmp_path, monkeypatch, family, has_cache):
    folder, tokenizer = lively_model(tmp_path, family, max_position_embeddings=16), tiny_tokenizer()
    pairs = [Pair(list(range(40, 40 + length)), [50, 1]) for length in (3, 14, 11, 2, 14)]
    expected = [greedy(plain_model(folder), pair.prompt, min(6, 16 - len(pair.prompt))) for pair in pairs]
    assert {len(tokens) for tokens in expected} == {2, 5, 6}
    model, runtime = opened(folder)
    monkeypatch.setattr(type(runtime), "generates_with_cache", has_cache)
    for batch_size in (1, 2, 5):
        made = answer_prompts(model, tokenizer, runtime, Ranks(), pairs, batch_size, 6)
        assert [each.prediction for each in made] == [tokenizer.decode(each).strip() for each in expected]


def test_a_models_escape_sequences_are_spelt_out(llama, generated, monkeypatch):
    written = tiny_tokenizer().encode("\x1b]0;title\x07\x9b2J\rover\r\n\tend</s>")
    monkeypatch.setattr(Decoder, "generate", lambda *_: [written])
    assert generated(llama, "a") == "a\\x1b]0;title\\x07\\x9b2J\\x0dover\r\n\tend\n"


def test_prompts_are_continued_greedily_whatever_the_generation_config_says(llama, generated):
    tokenizer, model = tiny_tokenizer(), plain_model(llama)
    expected = [p + tokenizer.decode(greedy(model, tokenizer.encode(p), 6)) for p in ("the red", "a")]
    assert generated(llama, "the red", "a", "--max_new_tokens", 6) == printable("\n\n".join(expected)) + "\n"


def test_a_seed_repeats_a_sample(llama, generated):
    def sample(*words):
        return generated(llama, "the", "--max_new_tokens", 12, "--temperature", 2, *words)

    assert sample("--seed", 1) == sample("--seed", 1) != sample("--seed", 2)
    assert sample() != sample()
    assert sample("--top_p", 1e-6) == generated(llama, "the", "--max_new_tokens", 12)


def test_a_chat_model_answers_through_its_template(tmp_path, generated):
    folder, tokenizer = lively_model(tmp_path, "llama"), tiny_tokenizer()
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)

    def continuation(text):
        return printable(tokenizer.decode(greedy(plain_model(folder), tokenizer.encode(text), 5)))

    words = [folder, "Hi", "--max_new_tokens", 5]
    assert generated(*words) == continuation("[user]Hi</s>[assistant]").strip() + "\n"
    assert generated(*words, "--system", "Be kind") == (
        continuation("[system]Be kind</s>[user]Hi</s>[assistant]").strip() + "\n"
    )
    assert generated(*words, "--no-chat") == "Hi" + continuation("Hi") + "\n"


def test_sentinels_are_filled(tmp_path, generated, monkeypatch):
    tokenizer, seen = tiny_tokenizer(), []

    def answer(self, prompts, count):
        seen.extend(map(tokenizer.decode, prompts))
        return [tokenizer.encode("<extra_id_0> red<extra_id_1> a ship<extra_id_0> no</s>")]

    monkeypatch.setattr(Decoder, "generate", answer)  # random weights would never name a sentinel
    folder = saved_model(tmp_path, "t5")
    assert generated(folder, "The <extra_id_0> fox sees <extra_id_1>.") == "The red fox sees a ship.\n"
    assert generated(folder, "<extra_id_0>, <extra_id_1> or <extra_id_2>") == "red, a ship or <extra_id_2>\n"
    assert seen[0] == "The<extra_id_0> fox sees<extra_id_1>.</s>"
    with pytest.raises(ConfigError, match="in order"):
        generated(folder, "The <extra_id_1>")

    train(tiny_config("t5", tmp_path, max_duration="1ba"))
    assert generated(tmp_path / "run", "The fox is ") == "The fox is red\n"
    assert seen[-1] == "The fox is<extra_id_0></s>"


def test_byt5s_sentinels_are_its_last_bytes(tmp_path, generated, monkeypatch):
    def answer(self, prompts, count):
        assert prompts == [[ord("A") + 3, 258, ord(".") + 3, 1]]
        return [[258, *(byte + 3 for byte in " café".encode()), 257, 1]]

    monkeypatch.setattr(Decoder, "generate", answer)
    config = {"vocab_size": 384, "decoder_start_token_id": 0, **TINY_SIZES["t5"]}
    T5ForConditionalGeneration(T5Config(**config)).save_pretrained(tmp_path)
    ByT5Tokenizer().save_pretrained(tmp_path)
    assert generated(tmp_path, "A <extra_id_0>.") == "A café.\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["a", "--top_p", "0.5"], "Add --temperature"),
        (["caf\udce9"], "isn't valid UTF-8"),
        (["a", "--system", "caf\udce9"], "isn't valid UTF-8"),
        (["a", "--num_beams", "2", "--temperature", "1"], "Remove one"),
        (["a", "--chat"], "no chat template"),
        (["a", "--system", "b", "--no-chat"], "Remove one"),
        (["a" * 2048], "2,048 tokens, and the model takes 2,048"),
    ],
)
def test_mistakes(llama, words, message):
    with pytest.raises(ConfigError, match=message):
        command("generate", llama, *words)
