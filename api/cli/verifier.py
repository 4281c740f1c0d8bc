"""The option `--verifier` of `predict` and `evaluate`, and the file that stores the verifier's answers."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from coopkit.utils.digests import digest_of
from coopkit.utils.errors import ConfigError
from coopkit.utils.files import cache_dir, create_like, remove_old, writing_to

if TYPE_CHECKING:
    from coopkit.classifier import Classifier

VERIFIER_KEYS = "TRAINER.G2D"
ANSWERS_KEPT = 30 * 24 * 3600  # seconds for which the cache keeps the answers of a command that did not finish


def add_verifier_options(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument("--verifier", metavar="NAME", help=purpose)
    parser.add_argument("--server", metavar="URL", help="an OpenAI-compatible server that runs the verifier")


def take_verifier_keys(args: argparse.Namespace, settings: dict[str, Any]) -> dict[str, Any]:
    """Remove the verifier's config keys from the model's `settings`, and return them."""
    if args.server and not args.verifier:
        raise ConfigError("--server needs --verifier, with the name that the server has for its model.")
    return {key: settings.pop(key) for key in list(settings) if args.verifier and key.startswith(VERIFIER_KEYS)}


def verified(
    model: "Classifier", name: str, server: str | None, keys: dict[str, Any], answers: Path | None
) -> "Classifier":
    """`keys` are config keys under VERIFIER_KEYS, with values as they were typed."""
    from yacs.config import CfgNode

    from coopkit.engine.options import from_section, to_section
    from coopkit.utils.config import merge
    from coopkit.vlm import VerifierSettings

    cfg = CfgNode({"TRAINER": {"G2D": to_section(VerifierSettings)}})
    merge(cfg, given := {f"{VERIFIER_KEYS}.MODEL": name, f"{VERIFIER_KEYS}.SERVER": server} | keys)
    settings = vars(from_section(VerifierSettings, cfg.TRAINER.G2D, VERIFIER_KEYS))
    chosen = {field: value for field, value in settings.items() if f"{VERIFIER_KEYS}.{field.upper()}" in given}
    return model.with_verifier(answers=answers, **chosen)


def answers_file(args: argparse.Namespace, target: Path | None) -> Path:
    """Return the file that keeps the verifier's answers, so that a stopped command can reuse them."""
    if target:
        answers = answers_beside(target)
        if target.exists() and not answers.exists():  # they tell as much as the output, which may be private
            with writing_to(answers):
                create_like(answers, target).close()
                answers.chmod(answers.stat().st_mode | 0o600)
        return answers
    folder = cache_dir() / "answers"
    remove_old(folder, "*.jsonl", ANSWERS_KEPT)
    return folder / f"{digest_of((Path.cwd(), vars(args)))}.jsonl"


def answers_beside(target: Path) -> Path:
    return target.with_name(f".{target.name}.answers")
