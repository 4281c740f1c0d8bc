"""MaPLe, from its equations."""

from reference.ivlp import IVLP


class MaPLe(IVLP):
    def visual_prompts(self):
        p = self.p
        prompts = [p["ctx"] @ p["proj.weight"].T + p["proj.bias"]]
        for j, text in enumerate(p["text_prompts"]):
            layer = f"compound_prompt_projections.{j}"
            prompts.append(text @ p[f"{layer}.weight"].T + p[f"{layer}.bias"])
        return prompts
