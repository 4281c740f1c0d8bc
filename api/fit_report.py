"""The HTML report on a newly fitted model."""

import logging
from collections import Counter
from pathlib import Path

from coopkit.assessment import Assessment
from coopkit.classifier import Classifier
from coopkit.datasets.image_folder import LabelledImages
from coopkit.findings import CLOSE, COPY, LEAK, TWO_LABELS, WRONG, rank_findings
from coopkit.report.scorecard import Outcome, Picture, Training, write_scorecard

PRECISION = 0.95

log = logging.getLogger("coopkit.fit")


def write_fit_report(page: Path, model: Classifier, found: Assessment, images: LabelledImages, source: str) -> None:
    """Write the report. A failure only logs a warning, so that the caller still gets the model."""
    try:
        (rows,) = found.reported.nonzero(as_tuple=True)
        outcomes = [
            Outcome(label, decision.label, decision.confidence, decision.details["unknown"])
            for label, decision in zip(found.scored.labels[rows].tolist(), found.decisions(rows), strict=True)
        ]
        suspects, repeats = list[Picture](), list[Picture]()
        for finding in rank_findings(found):
            clear = finding.kind in (WRONG, TWO_LABELS)
            picture = Picture(finding.path, finding.label, finding.suggested, finding.kind, finding.other, clear)
            if finding.kind != CLOSE:
                (repeats if finding.kind in (LEAK, COPY) else suspects).append(picture)
        sizes, kept = Counter(item.label for item in images.train), model.threshold(PRECISION)[1]
        training = Training(sizes, model.held_out, PRECISION, kept)
        evaluation = model.held_out.trained if model.held_out else None
        write_scorecard(page, source, model.classes, evaluation, outcomes, suspects, images.origins, repeats, training)
        log.info("Wrote the report to %s", page)
    except Exception as error:
        log.warning("The model is complete, but its report could not be written: %s", error)
