"""Matching and the searches in the trie."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coopkit.vlm.chat import Chat
from coopkit.vlm.matching import match, normalize
from coopkit.vlm.prompts import after_thinking, question_text, spoken
from coopkit.vlm.trie import Trie
from support.tiny_vlm import build_vlm

WORDS = ["tiger", "Tiger", "shark", "C", "C++", "C#", "F/A-18", "R&B", "crème", "東京", "ß", "2%", "?!", "🐈", "</s>"]
names = st.lists(st.sampled_from(WORDS), min_size=1, max_size=3).flatmap(
    lambda words: st.sampled_from([" ".join(words), "_".join(words), "-".join(words), "".join(words)])
)
shortlists = st.lists(names | st.text(min_size=1, max_size=6).filter(str.strip), min_size=1, max_size=10)


@pytest.fixture(scope="module", params=["qwen3_vl", "llava"])
def chat(request):
    return Chat(build_vlm(request.param)[1], thinking=False, max_image_size=64)


def search(trie, width, log_prob):
    def read(nodes):
        for node in nodes:
            trie.record(node, -1, [log_prob((*node, token)) for token in trie.children[node]])

    return trie.beam_search(width, read)


@given(shortlists, st.integers(1, 5))
def test_a_model_that_wants_a_candidate_gets_it(chat, shortlist, width):
    labels = [spoken(name) for name in shortlist]
    spelled = chat.spell(labels, "")
    for label, tokens in zip(labels, spelled, strict=True):
        wanted = (*tokens, chat.end)
        found = search(Trie(spelled, chat.end), width, lambda node, w=wanted: -0.1 if w[: len(node)] == node else -9)
        assert found == match(label, labels) == labels.index(label)  # of names that repeat, the first


@given(shortlists, st.integers(1, 5), st.integers(0, 1000))
def test_any_model_ends_at_a_candidate_and_a_wide_beam_at_the_likeliest(chat, shortlist, width, seed):
    trie, dice = Trie(chat.spell([spoken(name) for name in shortlist], ""), chat.end), random.Random(seed)
    assert search(trie, width, lambda _: -5 * dice.random()) in range(len(shortlist))
    for node in trie.children.keys() - trie.likeliest.keys():
        trie.record(node, -1, [-5 * dice.random() for _ in trie.children[node]])
    scores = trie.likelihoods()
    assert search(trie, len(shortlist), None) == scores.index(max(scores))


def test_an_empty_shortlist_is_refused():
    with pytest.raises(ValueError, match="at least one"):
        Trie([], 0)


def test_normalisation_keeps_the_symbols_that_carry_meaning():
    assert normalize(" F/A-18_Hornet,  R&B (Jack’s)! C++ Crème ") == "f/a 18 hornet r&b jack's c++ crème"


@pytest.mark.parametrize(
    ("answer", "labels", "expected"),
    [
        ("Forest.", ["river", "forest"], 1),
        ("**forest** (31.2%).", ["river", "forest"], 1),
        ("Forest (31.2)", ["river", "forest"], 1),
        ("milk 2%", ["milk", "milk 2%"], 1),
        ("Milk 2% (40.0%)", ["milk", "milk 2%"], 1),
        ("Ice_Cream", ["ice-cream", "ice cream"], 0),
        ("crocodile heads", ["crocodile", "crocodile head"], 1),
        ("Boeing 737-500", ["Boeing 737-300", "Boeing 737-400"], None),  # as near to one as to the other
        ("It is a forest", ["river", "forest"], None),
        ("...", ["?!", "forest"], None),
        ("", ["forest"], None),
    ],
)
def test_matching(answer, labels, expected):
    assert match(answer, labels) == expected


def test_braces_in_prompts_and_names_stay_text():
    assert question_text("{x} {candidates}", ["{0}", "{candidates}"], [0.235, 0.5]) == (
        "{x} {0} (23.5%), {candidates} (50.0%)"
    )


def test_a_thought_is_no_answer():
    assert after_thinking("<think>river?</think>\n\nforest") == "forest"
    assert after_thinking("<think>river") == ""
