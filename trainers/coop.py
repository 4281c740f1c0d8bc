"""CoOp: context optimisation (arXiv 2109.01134)."""

from dataclasses import dataclass

from coopkit.engine import TRAINER_REGISTRY
from coopkit.engine.options import option
from coopkit.trainers.parts.context import ContextMethod, Position


@TRAINER_REGISTRY.register()
class CoOp(ContextMethod):
    """The words around the class name are replaced by vectors, which are trained with cross-entropy."""

    @dataclass(frozen=True)
    class Config:
        n_ctx: int = option(16, minimum=1)
        ctx_init: str = ""  # initial words of the context; they override n_ctx and csc
        csc: bool = False  # class-specific contexts
        class_token_position: Position = "end"

    capturable = True

    def build_model(self) -> None:
        options = self.options
        self.learn_words(options.ctx_init, options.n_ctx, per_class=options.csc, position=options.class_token_position)
