"""The local back end against the reference implementation, on tiny random models."""

import json
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image

from coopkit.utils.errors import ModelError
from coopkit.vlm import Verifier, VerifierSettings, generator_dtype, loading, open_generator, reading
from coopkit.vlm.chat import Chat
from coopkit.vlm.generator import Question
from coopkit.vlm.local import LocalGenerator
from coopkit.vlm.prompts import PROMPT, THINK_FIRST, spoken
from reference.g2d import TextbookG2D
from support.tiny_vlm import TURN, build_vlm, pictures, saved_vlm

NAMES = ["tiger", "tiger shark", "tiger_cat", "crocodile", "crocodile head", "forest", "river", "sea", "sea lake"]
NAMES += ["F/A-18", "crème brûlée", "東京"]
SETTINGS = VerifierSettings(max_new_tokens=6)
KINDS = pytest.mark.parametrize("kind", TURN)
tiny = cache(build_vlm)


def local(kind, **changes):
    return LocalGenerator(*tiny(kind), replace(SETTINGS, **changes))


def textbook(kind, **options):
    return TextbookG2D(*tiny(kind), PROMPT, *TURN[kind], max_new_tokens=SETTINGS.max_new_tokens, **options)


def questions(count):
    """Pictures, prompts and shortlists that all differ in size."""
    random = np.random.default_rng(1)
    shortlists = [random.permutation(NAMES)[: random.integers(3, 11)].tolist() for _ in range(count)]
    return [
        Question(image, ", ".join(labels), labels) for image, labels in zip(pictures(count), shortlists, strict=True)
    ]


def ask(generator, asked, decoding):
    return [reply for batch in generator.answer(asked, decoding) for reply in batch.values()]


@KINDS
@pytest.mark.parametrize("decoding", ["cascade", "trie", "score"])
def test_labels_equal_the_textbook_version(kind, decoding):
    images, priors = pictures(6), np.random.default_rng(0).dirichlet([0.25] * len(NAMES), 6)
    verifier = Verifier(replace(SETTINGS, decoding=decoding))
    verifier.generator = local(kind)
    decisions = verifier.decide(images, priors, NAMES)
    expected = [textbook(kind).classify(*pair, NAMES, decoding) for pair in zip(images, priors.tolist(), strict=True)]
    assert [decision.label for decision in decisions] == expected
    assert expected != priors.argmax(1).tolist()


@KINDS
def test_batches_of_one_and_eight_give_the_textbook_text_and_scores(kind):
    asked, oracle = questions(8), textbook(kind)
    singly, together = (ask(local(kind, batch_size=size), asked, "cascade") for size in (1, 8))
    for question, one, eight in zip(asked, singly, together, strict=True):
        inputs = oracle.inputs(question.image, question.prompt)
        assert one.text == eight.text == oracle.free_answer(inputs)
        assert one.search == eight.search
        assert one.scores == pytest.approx(eight.scores, abs=2e-3)
        assert eight.scores[:3] == pytest.approx(oracle.likelihoods(inputs, question.labels[:3]), abs=2e-3)
    assert len({reply.text for reply in together}) > 1


@KINDS
def test_a_free_answer_goes_on_from_where_it_leaves_the_trie(kind):
    generator, oracle, asked = local(kind), textbook(kind), questions(4)
    inputs = generator.chat.inputs([q.prompt for q in asked], [q.image for q in asked])
    free = [oracle.generate(oracle.inputs(q.image, q.prompt), max_new_tokens=6) for q in asked]
    # Labels that follow the free answer for 1 to 4 tokens, beside branches that must stay hidden from it.
    tries = [reading.Trie([[40, 41], [*t[:1], 42], [*t[: n + 1], 43]], oracle.end) for n, t in enumerate(free)]
    with torch.inference_mode():
        texts = reading.Reading(generator.model, generator.chat, inputs, tries).generate({oracle.end}, 6)
    assert texts == [generator.chat.decode(tokens).strip() for tokens in free]


@pytest.mark.parametrize("kind", ["qwen3_vl", "llava"])
def test_one_pass_is_enough_where_the_model_takes_a_tree_mask(kind):
    generator, passes = local(kind), []
    with generator.model.register_forward_hook(lambda *_: passes.append(1)):
        replies = ask(generator, questions(8), "trie")
    assert len(passes) == 1
    assert all(reply.scores for reply in replies)


@pytest.mark.parametrize("beams", [1, 2])
def test_narrow_beams_read_a_large_trie_only_in_part(beams, monkeypatch):
    monkeypatch.setattr(reading, "ROWS", 2)
    asked, oracle = questions(4), textbook("qwen3_5", beams=beams)
    replies = ask(local("qwen3_5", beams=beams), asked, "trie")
    assert [r.search for r in replies] == [
        oracle.beam_search(oracle.inputs(q.image, q.prompt), q.labels) for q in asked
    ]
    assert any(reply.scores is None for reply in replies)


@KINDS
def test_thinking_scores_the_labels_after_the_thought(kind):
    asked, generator = questions(3), local(kind, thinking=True, thinking_tokens=5)
    chat, oracle = generator.chat, TextbookG2D(*tiny(kind), PROMPT, TURN[kind][0], " ")
    for question, reply in zip(asked, ask(generator, asked, "score"), strict=True):
        inputs = chat.inputs([question.prompt + THINK_FIRST], [question.image])
        thought = chat.decode(oracle.generate(inputs, max_new_tokens=5))
        said = thought.rstrip() + ("\n</think>\n\nAnswer:" if kind == "qwen3_5" else "\nAnswer:")
        inputs = chat.extend(inputs, [chat.tokenizer.encode(said)])
        assert reply.scores[:2] == pytest.approx(oracle.likelihoods(inputs, question.labels[:2]), abs=2e-3)


@pytest.mark.parametrize("kind", ["qwen3_vl", "qwen3_5"])
def test_a_caption_is_scored_without_an_end(kind):
    [question], oracle = questions(1), textbook(kind)
    [reply], spell = ask(local(kind), [question], "caption"), oracle.spell
    oracle.spell = lambda label: spell(f"A photo of a {label}")[:-1]
    expected = oracle.likelihoods(oracle.inputs(question.image, question.prompt), question.labels)
    assert reply.scores == pytest.approx(expected, abs=2e-3)


def test_a_model_that_always_thinks_is_made_to_stop():
    _, processor = build_vlm("qwen3_5")
    processor.chat_template = processor.chat_template.replace("enable_thinking is false", "false")
    chat = Chat(processor, thinking=False, max_image_size=64)
    assert chat.preamble() == "\n</think>\n\n"
    assert chat.preamble("stripes\n</think>\n\nAnswer: tiger") == "stripes\n</think>\n\nAnswer:"


@KINDS
def test_special_tokens_in_class_names_stay_text(kind):
    labels = [spoken(name) for name in ["<image>", "<|image_pad|>", "a<|im_end|>", "</s>", "{{ 7 * 7 }}"]]
    generator = local(kind)
    (reply,) = ask(generator, [Question(pictures(1)[0], ", ".join(labels), labels)], "score")
    assert len(set(reply.scores)) == len(labels)
    assert [generator.chat.decode(tokens).strip() for tokens in generator.chat.spell(labels, "")] == labels


def test_odd_pictures_are_answered_and_large_ones_capped():
    odd = [Image.new("L", (1, 1)), Image.new("RGBA", (3000, 2)), Image.new("CMYK", (1500, 1000))]
    generator, lengths = local("qwen3_vl", max_image_size=64), []
    with generator.model.register_forward_pre_hook(
        lambda _, __, inputs: lengths.append(inputs["image_grid_thw"].max()), with_kwargs=True
    ):
        assert len(ask(generator, [Question(image, "?", ["a", "b"]) for image in odd], "trie")) == 3
    assert max(lengths) <= 10  # patches a side


def test_scores_that_are_not_finite_are_no_answer():
    model, processor = build_vlm("llava")
    model.lm_head.weight.data[50] = torch.nan
    with pytest.raises(ModelError, match="not finite"):
        ask(LocalGenerator(model, processor, SETTINGS), questions(1), "trie")


def test_a_question_beyond_the_context_is_refused():
    with pytest.raises(ModelError, match="reads at most 2048"):
        ask(local("llava"), [Question(pictures(1)[0], "x, " * 2000, ["x"])], "trie")


@pytest.mark.parametrize("kind", ["qwen3_5", "llava", "text"])
def test_text_is_written_alike_in_any_batch(kind, tmp_path_factory):
    settings = replace(SETTINGS, model=saved_vlm(kind, tmp_path_factory.getbasetemp()))
    generator, prompts = open_generator(settings, images=False), ["tiger", "the crocodile head of the river"]
    (together,) = generator.write(prompts, 5)
    assert list(together.values()) == [next(generator.write([prompt], 5))[0] for prompt in prompts]
    assert all(together.values())


def test_loading_draws_no_bar_into_redirected_output(tmp_path, capsys):
    settings = replace(SETTINGS, model=saved_vlm("llava", tmp_path))
    capsys.readouterr()
    open_generator(settings)
    assert "Loading weights" not in capsys.readouterr().err


def test_a_model_that_takes_no_images_is_refused(tmp_path_factory):
    with pytest.raises(ModelError, match="takes no images"):
        open_generator(replace(SETTINGS, model=saved_vlm("text", tmp_path_factory.getbasetemp())))


def test_a_model_that_cannot_fit_is_refused_from_its_config_alone(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_vl"}))  # full size, and no weights
    monkeypatch.setattr(loading, "free_memory", lambda _: 8e9)
    with pytest.raises(ModelError, match=r"needs about \d\d\.\d GB as bfloat16, but cpu has 8.0 GB.*SmolVLM.*SERVER"):
        open_generator(replace(SETTINGS, model=str(tmp_path)), dtype=torch.bfloat16)


def test_a_folder_without_a_model_is_named(tmp_path):
    with pytest.raises(ModelError, match=f"Cannot load the generator .*{tmp_path.name}"):
        open_generator(replace(SETTINGS, model=str(tmp_path)))


@pytest.mark.parametrize(
    ("device", "native", "precision", "wanted"),
    [
        ("mps", False, "auto", torch.bfloat16),
        ("cuda", True, "auto", torch.bfloat16),
        ("cuda", False, "auto", torch.float16),
        ("cuda", False, "fp32", torch.float32),
        ("cpu", False, "auto", torch.float32),
    ],
)
def test_on_a_gpu_the_generator_does_not_inherit_fp32(monkeypatch, device, native, precision, wanted):
    monkeypatch.setattr("torch.cuda.is_bf16_supported", lambda including_emulation: native)
    assert generator_dtype(device, torch.float32, precision) == wanted


def test_qwen_is_loaded_without_its_conv3d_and_scores_the_same(tmp_path_factory):
    folder = saved_vlm("qwen3_vl", tmp_path_factory.getbasetemp())
    plain, asked = local("qwen3_vl"), questions(2)
    fused = open_generator(replace(SETTINGS, model=folder))
    convolves = [any(isinstance(m, torch.nn.Conv3d) for m in side.model.modules()) for side in (plain, fused)]
    assert convolves == [True, False]
    for ours, theirs in zip(ask(fused, asked, "score"), ask(plain, asked, "score"), strict=True):
        assert ours.scores == pytest.approx(theirs.scores, abs=1e-4)
