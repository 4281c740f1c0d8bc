"""The settings of a generator and of G2D. Each field is also a config key, in capitals, under TRAINER.G2D."""

from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from coopkit.utils.errors import ConfigError, unknown_name
from coopkit.vlm.prompts import CANDIDATES, PROMPT

DEFAULT_MODEL = "Qwen/Qwen3-VL-8B-Instruct"
SMALL_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
KEY_VARIABLE = "COOPKIT_API_KEY"  # not OPENAI_API_KEY, which would hand that key to any server
SCORING = ("score", "caption")  # the decodings that need each candidate's likelihood
WEIGHING = ("vote", *SCORING)  # the decodings that combine the answer with the prior
CAUTIOUS_WEIGHT = 4.0  # the prior's weight that did best on the development sets, over CLIP and SigLIP 2
ROUTING = frozenset({"mode", "theta_high", "theta_low"})


@dataclass(frozen=True)
class GeneratorSettings:
    """Which generative model answers, and where it runs."""

    model: str = DEFAULT_MODEL  # a Hugging Face repository, a folder, or the name that the server knows
    server: str = ""  # such as http://localhost:8000/v1; empty runs the model in this process
    server_type: str = "auto"
    concurrency: int = 8  # the number of simultaneous requests
    timeout: float = 120.0  # seconds for one request
    retries: int = 3
    batch_size: int = 8
    max_image_size: int = 512  # longest side, in pixels
    max_new_tokens: int = 32  # the most tokens in a free answer
    beams: int = 5
    thinking: bool = False
    thinking_tokens: int = 1024

    def __post_init__(self) -> None:
        self._one_of("server_type", "auto", "vllm", "sglang", "llamacpp", "plain")
        self._at_least(1, "concurrency", "batch_size", "max_new_tokens", "beams", "thinking_tokens")
        self._at_least(0, "retries")
        self._at_least(32, "max_image_size")
        if not self.timeout > 0:
            raise ConfigError(f"TIMEOUT is {self.timeout}. Give a number of seconds above 0.")
        if self.server:
            _check_address(self.server)

    def _one_of(self, field: str, *allowed: str) -> None:
        if getattr(self, field) not in allowed:
            raise unknown_name(field.upper(), getattr(self, field), allowed)

    def _at_least(self, least: int, *fields: str) -> None:
        for field in fields:
            if not getattr(self, field) >= least:
                raise ConfigError(f"{field.upper()} is {getattr(self, field)}. Make it {least} or more.")


@dataclass(frozen=True)
class VerifierSettings(GeneratorSettings):
    """The settings of the method, with the defaults of the paper's section 3.5."""

    mode: str = "g2d"  # clip, verifier or generator sends every image along that route
    theta_high: float = 0.7  # at this top probability or above, the prior's answer stands
    theta_low: float = 0.0  # at this top probability or below, the generator decides alone; 0 turns that off
    k: int = 0  # the number of candidates; with 0, the entropy sets it
    k_min: int = 3
    k_max: int = 10
    entropy_low: float = 0.5  # in nats
    entropy_high: float = 2.0
    decoding: str = "cascade"
    prior_weight: float = 1.0  # multiplies the prior's log-probability in `score`, `caption` and `vote`
    probabilities: bool = True  # whether the prompt shows the prior's probabilities
    prompt: str = PROMPT
    ask_all: bool = False  # also record the answers that routing does not need, for the analyses

    def __post_init__(self) -> None:
        super().__post_init__()
        self._one_of("mode", "g2d", "clip", "verifier", "generator")
        self._one_of("decoding", "cascade", "trie", *WEIGHING)
        self._at_least(0, "k", "entropy_low", "prior_weight")
        self._at_least(1, "k_min")
        if not 0 <= self.theta_low <= self.theta_high <= 1:
            raise ConfigError(
                f"THETA_LOW is {self.theta_low} and THETA_HIGH is {self.theta_high}. "
                "They are probabilities: choose 0 <= THETA_LOW <= THETA_HIGH <= 1."
            )
        if self.k_min > self.k_max:
            raise ConfigError(f"K_MIN ({self.k_min}) is above K_MAX ({self.k_max}). Swap them.")
        if not self.entropy_low < self.entropy_high:
            raise ConfigError(f"ENTROPY_LOW ({self.entropy_low}) must be below ENTROPY_HIGH ({self.entropy_high}).")
        if CANDIDATES not in self.prompt:
            raise ConfigError(f"PROMPT does not say where the candidates go. Put {CANDIDATES} in it.")
        if self.server and self.decoding in SCORING:
            raise ConfigError(
                f"DECODING {self.decoding} needs each candidate's likelihood, which a chat server does not give. "
                "Use DECODING vote or cascade, or run the model locally."
            )
        if self.thinking and self.decoding == "caption":
            raise ConfigError("DECODING caption asks no question to think about. Leave out THINKING.")


def cautious_settings(model: str, trained: bool, given: dict[str, Any]) -> VerifierSettings:
    """Complete the `given` settings with defaults under which a weak verifier does not make a classifier worse.

    Over a `trained` classifier a weak verifier lost at every threshold, so no image is routed unless the user says so.
    """
    defaults: dict[str, Any] = {"decoding": "score", "prior_weight": CAUTIOUS_WEIGHT}
    routed_by_user = bool(ROUTING & given.keys())
    if given.get("server"):
        defaults["decoding"] = "cascade" if routed_by_user and "prior_weight" not in given else "vote"
    if trained and not routed_by_user:
        defaults["theta_high"] = 0.0
    return VerifierSettings(model, **defaults | given)


def _check_address(server: str) -> None:
    """No message here repeats the address, as it may hold a secret."""
    malformed = ConfigError("SERVER is not a web address. Write it like http://localhost:8000/v1.")
    try:
        url = urlsplit(server)
        if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
            raise malformed
    except ValueError:
        raise malformed from None
    if "@" in url.netloc or url.query or url.fragment:
        raise ConfigError(
            f"SERVER holds a password or a query, which would be logged. Remove it, and put the key in {KEY_VARIABLE}."
        )
