#!/usr/bin/env bash
# Sets up .venv, then shows zero-shot CLIP beside GPE, trained on 8 images of each handwritten digit.
# It fetches CLIP's weights (600 MB) once, and computes for about 3 minutes on two cores. KEY VALUE pairs are passed on.
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"

# Without bf16 a step takes about three times as long.
epochs=$(python -I -c '
from coopkit.engine.device import pick_device, pick_precision
print(15 if pick_precision("auto", pick_device()) == "bf16" else 5)')

coopkit protocol fewshot digits --trainer GPE --shots 8 --seeds 1 --output "${OUTPUT:-output/demo}" \
    OPTIM.MAX_EPOCH "$epochs" TEST.MAX_IMAGES 150 VERBOSE False "$@"

cat <<TEXT

To go on with your own photos, put a few of each class into photos/CLASS/, and run:

  source $(printf %q "$CHECKOUT/.venv/bin/activate")
  coopkit fit photos -o my.model                    # learns the classes, and says how accurate it is
  coopkit predict my.model new --sort-into sorted   # sorts the images of the folder new by class
  coopkit predict my.model new --to-label 20        # names the images that are most worth labelling

docs/own-images.md is a tutorial for these commands.
TEXT
