"""Generative models as verifiers of a classifier's shortlist (G2D), in this process or on a server."""

from coopkit.vlm.generator import open_generator
from coopkit.vlm.settings import GeneratorSettings, VerifierSettings
from coopkit.vlm.verifier import Answer, Decision, Verifier

__all__ = ["Answer", "Decision", "GeneratorSettings", "Verifier", "VerifierSettings", "open_generator"]
