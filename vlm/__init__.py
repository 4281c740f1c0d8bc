from coopkit.vlm.generator import open_generator
from coopkit.vlm.settings import GeneratorSettings, VerifierSettings
from coopkit.vlm.verifier import Answer, Decision, Verifier

__all__ = ["Answer", "Decision", "GeneratorSettings", "Verifier", "VerifierSettings", "open_generator"]
