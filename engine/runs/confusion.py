"""The confusion matrix as a picture, drawn with Pillow because a plotting library takes long to import."""

import unicodedata
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from coopkit.engine.model.metrics import confusion_matrix
from coopkit.utils.text import printable

SIDE = 1000  # in pixels; with more classes than this, adjacent classes share a row and a column
LARGEST_CELL, CELL_WITH_NAME, CELL_WITH_NUMBER = 36, 14, 24
LEFT, TOP, LONGEST_NAME = 190, 36, 28
BLUE = (8, 69, 148)


def confusion_picture(labels: Sequence[int], predictions: Sequence[int], names: Sequence[str]) -> Image.Image:
    """Draw one row per true class, showing the fraction of its images assigned to each predicted class."""
    count = min(len(names), SIDE)
    rows, columns = ([n * count // len(names) for n in classes] for classes in (labels, predictions))
    shares = confusion_matrix(rows, columns, count).numpy()
    cell = min(LARGEST_CELL, SIDE // count)
    cells = ImageOps.colorize(Image.fromarray((255 * shares).round().astype(np.uint8)), "white", BLUE)
    picture = Image.new("RGB", (LEFT + max(count * cell, LEFT), TOP + count * cell), "white")
    picture.paste(cells.resize((count * cell,) * 2, Image.Resampling.NEAREST), (LEFT, TOP))
    draw = ImageDraw.Draw(picture)
    draw.text((LEFT, 2), "True class by row, predicted by column, %", "black")
    for row, name in enumerate(names if cell >= CELL_WITH_NAME else ()):
        middle = (row + 0.5) * cell
        # The default font has only ASCII characters.
        letters = unicodedata.normalize("NFKD", printable(name)).encode("ascii", "ignore").decode()
        draw.text((LEFT - 6, TOP + middle), f"{letters[:LONGEST_NAME]}  {row}", "black", anchor="rm")
        draw.text((LEFT + middle, TOP - 8), str(row), "black", anchor="mm")
        for column in shares[row].nonzero()[0] if cell >= CELL_WITH_NUMBER else ():
            place, share = (LEFT + (column + 0.5) * cell, TOP + middle), shares[row, column]
            draw.text(place, f"{100 * share:.0f}", "white" if share > 0.5 else "black", anchor="mm")
    return picture
