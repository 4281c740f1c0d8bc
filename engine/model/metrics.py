"""Classification metrics, and their log lines in CoOp's format."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def classification_metrics(labels: Sequence[int], predictions: Sequence[int], names: Sequence[str]) -> dict[str, Any]:
    """Return the metrics in percent. Macro F1 and the per-class results cover only the classes in `labels`."""
    totals, predicted = Counter(labels), Counter(predictions)
    hits = Counter(label for label, prediction in zip(labels, predictions, strict=True) if label == prediction)
    per_class: list[dict[str, Any]] = [
        {
            "label": label,
            "name": names[label],
            "total": total,
            "correct": hits[label],
            "accuracy": 100 * hits[label] / total,
            "f1": 200 * hits[label] / (total + predicted[label]),
        }
        for label, total in sorted(totals.items())
    ]
    return {
        "accuracy": 100 * hits.total() / len(labels),
        "macro_f1": sum(row["f1"] for row in per_class) / len(per_class),
        "total": len(labels),
        "correct": hits.total(),
        "per_class": per_class,
    }


def mean_class_accuracy(metrics: dict[str, Any]) -> float:
    return sum(row["accuracy"] for row in metrics["per_class"]) / len(metrics["per_class"])


def confusion_matrix(labels: Sequence[int], predictions: Sequence[int], classes: int) -> Tensor:
    """Return the row-normalised confusion matrix [C, C]. The row of a class without images is zero."""
    counts = torch.zeros(classes, classes)
    counts.index_put_((torch.tensor(labels), torch.tensor(predictions)), torch.tensor(1.0), accumulate=True)
    return counts.div_(counts.sum(1, keepdim=True).clamp(min=1))


def result_lines(metrics: dict[str, Any], per_class: bool) -> str:
    lines = [
        "=> result",
        f"* total: {metrics['total']:,}",
        f"* correct: {metrics['correct']:,}",
        f"* accuracy: {metrics['accuracy']:.1f}%",
        f"* error: {100 - metrics['accuracy']:.1f}%",
        f"* macro_f1: {metrics['macro_f1']:.1f}%",
    ]
    if per_class:
        row = "* class: {label} ({name})\ttotal: {total:,}\tcorrect: {correct:,}\tacc: {accuracy:.1f}%"
        lines += ["=> per-class result", *map(row.format_map, metrics["per_class"])]
        lines.append(f"* average: {mean_class_accuracy(metrics):.1f}%")
    return "\n".join(lines)
