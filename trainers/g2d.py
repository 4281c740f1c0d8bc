"""G2D: CLIP proposes a shortlist and, where it is unsure, a generative model picks from it. See coopkit.vlm."""

import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor
from yacs.config import CfgNode

from coopkit import vlm
from coopkit.datasets import Datum
from coopkit.engine import TRAINER_REGISTRY, Decision, Method, Scores, Step
from coopkit.engine.device import seeded
from coopkit.engine.options import option
from coopkit.engine.processes import divided
from coopkit.engine.steps import UNLABELLED
from coopkit.trainers.priors import PRIORS, Prior, WaffleOptions
from coopkit.utils.logs import log
from coopkit.vlm.matching import match
from coopkit.vlm.prompts import spoken
from coopkit.vlm.settings import SCORING
from coopkit.vlm.verifier import ROUTES

ANSWERS = "answers.jsonl"
CHUNK = 256  # the average number of images that are decided together


class Verify(Step):
    """A generator decides the doubtful images. Its replies are kept in, and reused from, the file `answers`."""

    needs_pictures = True
    batch_size = 64  # enough doubtful images to fill a generator's batches
    awaits_threshold = False  # whether the first call should explain why no image is routed

    def __init__(
        self, settings: vlm.VerifierSettings, answers: str | Path | None, method: Method, precision: str
    ) -> None:
        device, dtype = method.backbone.device, method.backbone.dtype
        self.verifier = vlm.Verifier(settings, answers, device, vlm.generator_dtype(device, dtype, precision))
        self.names = method.classes.names

    def __call__(self, scores: Scores) -> Scores:
        """Each decision's details hold its route and, for a labelled image, all that the analyses need."""
        if self.awaits_threshold:
            self.awaits_threshold = False
            log.warning(
                "The verifier is not asked, because a trained model is often the better of the two. "
                "`coopkit evaluate MODEL DATA --verifier NAME` checks it on labelled images, and finds a threshold. "
                "To use it unchecked, set TRAINER.G2D.THETA_HIGH (in Python, theta_high), for example to 0.7."
            )
        names, items, priors = self.names, scores.items, scores.probabilities
        pictures = scores.pictures or [None] * len(items)
        images = [picture or item.impath for item, picture in zip(items, pictures, strict=True)]
        labelled = items[0].label != UNLABELLED
        with nullcontext() if self.verifier.settings.server else seeded("verifier"):  # loading draws random numbers
            verdicts = self.verifier.decide(images, priors, names, progress=labelled)
        labels = [spoken(name) for name in names]
        return scores.with_decisions(
            Decision(
                verdict.label,
                self._confidence(verdict, old),
                {"route": verdict.route} | (_details(verdict, prior, item.label, names, labels) if labelled else {}),
            )
            for item, prior, verdict, old in zip(items, priors, verdicts, scores.decisions, strict=True)
        )

    def _confidence(self, verdict: vlm.Verdict, old: Decision) -> float:
        """A calibrated confidence is below the top probability, and only a generator's own scores may raise it.

        They never do for an unknown image, because a generator must choose a class however unlike them the image is.
        """
        is_scored = verdict.route != "clip" and self.verifier.settings.decoding in SCORING
        if "unknown" not in old.details or (is_scored and not old.details["unknown"]):
            return verdict.confidence
        return min(verdict.confidence, old.confidence)


@TRAINER_REGISTRY.register()
class G2D(Prior):
    @dataclass(frozen=True)
    class Config(vlm.VerifierSettings, WaffleOptions):
        prior: Literal["clip", "dclip", "waffleclip", "cupl", "comparative"] = "clip"
        precision: str = "auto"  # filled from PRECISION
        answers: str = option("", affects_results=False)  # a file that runs share; by default the run's own
        batch_size: int = option(vlm.VerifierSettings.batch_size, affects_results=False)
        concurrency: int = option(vlm.VerifierSettings.concurrency, affects_results=False)
        timeout: float = option(vlm.VerifierSettings.timeout, affects_results=False)
        retries: int = option(vlm.VerifierSettings.retries, affects_results=False)

    needs = ("text",)

    @classmethod
    def extend_cfg(cls, cfg: CfgNode) -> None:
        super().extend_cfg(cfg)
        del cfg.TRAINER[cls.section]["PRECISION"]

    @classmethod
    def options_from(cls, cfg: CfgNode) -> Any:
        cfg = cfg.clone()
        cfg.TRAINER[cls.section]["PRECISION"] = cfg.PRECISION
        return super().options_from(cfg)

    @classmethod
    def check(cls, options: Any) -> None:
        PRIORS[options.prior].check(options)

    def class_features(self) -> Tensor:
        return PRIORS[self.options.prior](self.backbone, self.classes, self.options).class_features()

    def decide(self, scored: Iterable[tuple[Datum, Tensor]], folder: Path) -> Iterator[Decision]:
        verify = Verify(self.options, self.options.answers or folder / ANSWERS, self, self.options.precision)

        def decide(part: Sequence[tuple[Datum, Tensor]]) -> Sequence[Decision]:
            items, rows = zip(*part, strict=True)
            priors = torch.stack(rows)
            return verify(replace(Scores.of(priors.log()), probabilities=priors, items=items)).decisions

        for chunk in _chunks(scored):
            yield from divided(decide, chunk)

    def summarize(self, items: Sequence[Datum], decisions: Sequence[Decision]) -> dict[str, Any]:
        before = [decision.details["prior"]["rank"] == 1 for decision in decisions]
        after = [decision.label == item.label for decision, item in zip(decisions, items, strict=True)]
        changes = [right - was for was, right in zip(before, after, strict=True)]
        taken = [decision.details["route"] for decision in decisions]
        routes = {route: taken.count(route) for route in ROUTES}
        rescued, broken, prior_accuracy = changes.count(1), changes.count(-1), 100 * sum(before) / len(items)
        log.info("Routes: %s", ", ".join(f"{route} {n} ({n / len(items):.1%})" for route, n in routes.items()))
        log.info("The prior alone: %.1f%%. The generator rescued %d and broke %d", prior_accuracy, rescued, broken)
        return {"g2d": {"routes": routes, "prior_accuracy": prior_accuracy, "rescued": rescued, "broken": broken}}


def _chunks(scored: Iterable[tuple[Datum, Tensor]]) -> Iterator[list[tuple[Datum, Tensor]]]:
    """Split by file names, so that a resumed run forms the same batches and rounds like an uninterrupted one."""
    chunk = []
    for pair in scored:
        chunk.append(pair)
        if zlib.crc32(os.fsencode(Path(pair[0].impath).name)) % CHUNK == 0:
            yield chunk
            chunk = []
    if chunk:
        yield chunk


def _details(decision: vlm.Verdict, prior: Tensor, truth: int, names: Sequence[str], labels: list[str]) -> dict:
    """Return what the analyses need. Classes are given by number, since names may repeat."""
    shortlist = decision.candidates
    rank = 1 + int((prior > prior[truth]).sum() + (prior[:truth] == prior[truth]).sum())
    details: dict[str, Any] = {
        "candidates": [names[index] for index in shortlist],
        "prior": {"classes": shortlist, "probabilities": prior[shortlist].tolist(), "rank": rank},
    }
    for role, answer in (("verifier", decision.verifier), ("generator", decision.generator)):
        if answer:
            details[role] = {"class": answer.label, "stage": answer.stage, "text": answer.text}
            if answer.text is not None:
                details[role]["is_class"] = match(answer.text, labels, fuzzy=False) is not None
    if decision.verifier and (scores := decision.verifier.scores):
        details["verifier"]["scores"] = [scores.get(index) for index in shortlist]  # None for a repeated name
    return details
