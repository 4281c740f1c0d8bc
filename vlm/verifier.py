"""G2D, which lets a generator choose among a classifier's best classes where that classifier is unsure."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from coopkit.utils.logs import progress_bar
from coopkit.vlm.generator import Generator, ImageSource, Question, Reply
from coopkit.vlm.matching import match
from coopkit.vlm.opening import generator_dtype, open_generator
from coopkit.vlm.prompts import CAPTION_PROMPT, question_text, spoken
from coopkit.vlm.settings import SCORING, VerifierSettings
from coopkit.vlm.store import AnswerStore, identity_of

if TYPE_CHECKING:
    import torch

ROUTES = ("clip", "verifier", "generator", "fallback")
BLANK_SHARE = 0.5  # `caption` subtracts this much of a name's log-likelihood for a blank image
BLANK_NAMES = 50  # how many names are scored for the blank image in one pass


@dataclass(frozen=True)
class Answer:
    """The generator's reply to one question, in terms of classes."""

    label: int | None  # None if a server named no candidate
    stage: str  # the stage of decoding that chose it: exact, fuzzy, trie, score or none
    text: str | None  # the free answer
    scores: dict[int, float] | None  # each candidate's log-likelihood, from a local verifier
    confidence: float | None = None  # only from the decodings `score` and `caption`


@dataclass(frozen=True)
class Verdict:
    label: int
    confidence: float  # the prior's probability of the label; with `score`, its probability among the candidates
    route: str  # one of ROUTES
    candidates: list[int]  # the shortlist, best first; the first is the prior's own choice
    verifier: Answer | None = None
    generator: Answer | None = None


def shortlist_size(probabilities: np.ndarray, settings: VerifierSettings) -> int:
    """Return the number of candidates K, which grows with the entropy (the paper's equation 3)."""
    p = probabilities[probabilities > 0].astype(np.float64)
    span = (settings.entropy_low, settings.entropy_high)
    k = np.interp(-(p * np.log(p)).sum(), span, (settings.k_min, settings.k_max))
    return min(settings.k or math.floor(k + 0.5), len(probabilities))


def route_of(top_probability: float, theta_high: float, theta_low: float = 0.0) -> str:
    """Return who decides an image (the paper's equation 5)."""
    if top_probability >= theta_high:
        return "clip"
    return "generator" if top_probability <= theta_low else "verifier"


def posterior(scores: ArrayLike, probabilities: ArrayLike, prior_weight: float) -> np.ndarray:
    """Return the candidates' probabilities under the decoding `score`.

    A weight above 1 shrinks the verifier's scores and leaves the prior as it is, so that it inflates no confidence.
    """
    logits = np.asarray(scores) + prior_weight * np.log(np.asarray(probabilities, dtype=np.float64).clip(min=1e-45))
    weights = np.exp((logits - logits.max()) / max(1.0, prior_weight))
    return weights / weights.sum()


def weighed(answer: Answer, prior: np.ndarray, prior_weight: float, decoding: str) -> Answer:
    """Combine the verifier's own answer with the prior, if the decoding does that.

    Under `vote`, the class that the verifier names scores 1, and all others 0.
    """
    if decoding in SCORING:
        assert answer.scores is not None
        classes = list(answer.scores)
        shares = posterior(list(answer.scores.values()), prior[classes], prior_weight)
        return replace(answer, label=classes[shares.argmax()], confidence=float(shares.max()))
    if decoding == "vote" and answer.label is not None:
        classes = [int(prior.argmax()), answer.label]
        return replace(answer, label=classes[posterior([0, 1], prior[classes], prior_weight).argmax()])
    return answer


class Verifier:
    """Revises predictions. The generator is loaded when the first image needs it, and stays for later calls.

    With `answers`, replies are kept in that file and reused. `device` and `dtype` are for a local generator.
    """

    def __init__(
        self,
        settings: VerifierSettings,
        answers: str | Path | None = None,
        device: "torch.device | str" = "cpu",
        dtype: "torch.dtype | None" = None,
    ) -> None:
        self.settings, self.device, self.dtype = settings, device, dtype
        precision = "" if settings.server else str(dtype or generator_dtype(device))
        self.store = AnswerStore(answers, identity_of(settings, precision)) if answers else None
        self._blank_scores: dict[str, float] = {}

    @cached_property
    def generator(self) -> Generator:
        return open_generator(self.settings, self.device, self.dtype)

    @property
    def _asked_decoding(self) -> str:
        """`vote` asks the generator exactly what `cascade` does."""
        return "cascade" if self.settings.decoding == "vote" else self.settings.decoding

    def decide(
        self, images: Sequence[ImageSource], probabilities: ArrayLike, names: Sequence[str], progress: bool = False
    ) -> list[Verdict]:
        """Return a verdict for each image. `probabilities` is [images, classes], on the CPU."""
        settings, priors = self.settings, np.asarray(probabilities)
        if priors.shape != (len(images), len(names)) or not names or not np.isfinite(priors).all():
            raise ValueError(f"Expected finite probabilities for {len(images)} images and {len(names)} classes.")
        names = [spoken(name) for name in names]
        shortlists = [_ranked(prior)[: shortlist_size(prior, settings)].tolist() for prior in priors]
        routes = [
            route_of(float(prior.max()), settings.theta_high, settings.theta_low)
            if settings.mode == "g2d"
            else settings.mode
            for prior in priors
        ]

        def needing(route: str) -> list[int]:
            return [row for row in range(len(images)) if settings.ask_all or routes[row] == route]

        # The generator alone is told nothing of the prior, not even by the order of the names.
        everything = list(dict.fromkeys(names))
        open_prompt = self._prompt(everything)
        questions = {
            "verifier": {
                row: self._verify(images[row], priors[row], shortlists[row], names) for row in needing("verifier")
            },
            "generator": {row: Question(images[row], open_prompt, everything) for row in needing("generator")},
        }
        answers: list[dict[str, Answer]] = [{} for _ in images]
        for route, asked in questions.items():
            notes = [_notes(images[row], priors[row], shortlists[row], names, route) for row in asked]
            replies = self._replies(list(asked.values()), notes, route if progress else None)
            if settings.decoding == "caption":
                replies = self._less_blank(replies, list(asked.values()), everything)
            for (row, question), reply in zip(asked.items(), replies, strict=True):
                classes = _distinct(shortlists[row] if route == "verifier" else _ranked(priors[row]).tolist(), names)
                answer = self._interpret(reply, question.labels, classes)
                if route == "verifier":
                    answers[row][route] = weighed(answer, priors[row], settings.prior_weight, settings.decoding)
                else:
                    answers[row][route] = replace(weighed(answer, priors[row], 0, settings.decoding), scores=None)
        return [_verdict(*parts) for parts in zip(routes, priors, shortlists, answers, strict=True)]

    def _verify(self, image: ImageSource, prior: np.ndarray, shortlist: list[int], names: list[str]) -> Question:
        classes = _distinct(shortlist, names)
        shown = prior[list(classes.values())].tolist() if self.settings.probabilities else None
        return Question(image, self._prompt(list(classes), shown), list(classes))

    def _prompt(self, labels: list[str], probabilities: list[float] | None = None) -> str:
        if self.settings.decoding == "caption":
            return CAPTION_PROMPT
        return question_text(self.settings.prompt, labels, probabilities)

    def _less_blank(self, replies: list[Reply], questions: list[Question], names: list[str]) -> list[Reply]:
        """Reduce the generator's bias towards common names, which shows in its scores for a blank image."""
        needed = {label for question in questions for label in question.labels} - self._blank_scores.keys()
        for start in range(0, len(names), BLANK_NAMES):  # fixed groups, so that a name's score always rounds alike
            if needed.intersection(group := names[start : start + BLANK_NAMES]):
                question = Question(Image.new("RGB", (512, 512), "grey"), CAPTION_PROMPT, group)
                [reply] = self._replies([question], [{"question": "blank", "candidates": group}], None)
                self._blank_scores |= zip(group, reply.scores or (), strict=True)
        blank = ([BLANK_SHARE * self._blank_scores[label] for label in question.labels] for question in questions)
        pairs = zip(replies, blank, strict=True)
        return [replace(reply, scores=np.subtract(reply.scores or [], own).tolist()) for reply, own in pairs]

    def _replies(self, questions: list[Question], notes: list[dict[str, Any]], title: str | None) -> list[Reply]:
        store, decoding = self.store, self._asked_decoding
        keys = [store.key(question) if store else str(index) for index, question in enumerate(questions)]
        replies = {key: reply for key in keys if store and (reply := store.get(key, decoding))}
        missing = list({key: index for index, key in enumerate(keys) if key not in replies}.values())
        if missing:
            batches = self.generator.answer([questions[index] for index in missing], decoding)
            done = len(keys) - len(missing)
            with progress_bar(title, len(keys), done) if title else nullcontext() as bar:
                for batch in batches:
                    entries = [(keys[missing[i]], reply, notes[missing[i]]) for i, reply in batch.items()]
                    if store and (answered := [entry for entry in entries if not entry[1].is_empty]):
                        store.add(decoding, answered)
                    replies |= {key: reply for key, reply, _ in entries}
                    if bar is not None:
                        bar.update(len(batch))
        return [replies[key] for key in keys]

    def _interpret(self, reply: Reply, labels: Sequence[str], classes: dict[str, int]) -> Answer:
        """`labels` are in the order of the question, and `classes` in that of the prior."""
        decoding, ids = self._asked_decoding, [classes[label] for label in labels]
        scores = dict(zip(ids, reply.scores, strict=True)) if reply.scores else None
        if decoding in SCORING:
            return Answer(None, "score", reply.text, scores)  # `weighed` chooses the class
        if decoding == "cascade" and reply.text:
            ranked = list(classes)
            for stage in ("exact", "fuzzy"):
                if (index := match(reply.text, ranked, fuzzy=stage == "fuzzy")) is not None:
                    return Answer(classes[ranked[index]], stage, reply.text, scores)
        if reply.search is None:
            return Answer(None, "none", reply.text, scores)
        return Answer(ids[reply.search], "trie", reply.text, scores)


def _ranked(prior: np.ndarray) -> np.ndarray:
    return np.argsort(-prior, kind="stable")


def _distinct(ranked: list[int], names: list[str]) -> dict[str, int]:
    """Map each name to its class, best first. A name that repeats stands for the class that ranks higher."""
    classes: dict[str, int] = {}
    for index in ranked:
        classes.setdefault(names[index], index)
    return classes


def _notes(image: ImageSource, prior: np.ndarray, shortlist: list[int], names: list[str], route: str) -> dict[str, Any]:
    return {
        "question": route,
        "path": None if isinstance(image, Image.Image) else str(image),
        "candidates": [names[index] for index in shortlist],
        "probabilities": prior[shortlist].tolist(),
    }


def _verdict(route: str, prior: np.ndarray, shortlist: list[int], answers: dict[str, Answer]) -> Verdict:
    label, confidence = shortlist[0], None
    if answer := answers.get(route):
        if answer.label is None:
            route = "fallback"
        else:
            label, confidence = answer.label, answer.confidence
    return Verdict(label, float(prior[label]) if confidence is None else confidence, route, shortlist, **answers)
