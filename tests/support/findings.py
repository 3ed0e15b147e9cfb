"""Small images that each have any of three findings, with a sheet for each site and for all."""

import csv

import numpy as np
from PIL import Image, ImageDraw

from fedsight.core.seeds import derive_generator

FINDINGS = ("disc", "square", "stripes")
# Each training site has never labelled one of the findings.
LABELLED = {"lyon": ("disc", "square"), "oslo": FINDINGS, "pune": ("square", "stripes")}


def draw(present, generator, tint):
    image = Image.fromarray(generator.normal(tint, 12, (32, 32, 3)).clip(0, 255).astype(np.uint8))
    pen, (x, y) = ImageDraw.Draw(image), generator.integers(0, 3, 2).tolist()
    if "disc" in present:
        pen.ellipse((x, y, x + 13, y + 13), fill="red")
    if "square" in present:
        pen.rectangle((x + 17, y, x + 29, y + 12), fill="blue")
    for row in range(y + 18, 32, 4) if "stripes" in present else ():
        pen.line((0, row, 32, row), fill="green", width=3)
    return image


def write_findings(root, images=70):
    """Write SITE/sheet.csv with the site's own columns, and all.csv with empty cells."""
    everything = []
    for site, labelled in LABELLED.items():
        (root / site).mkdir(parents=True)
        generator, rows = derive_generator(0, site), []
        tint = generator.integers(190, 230, 3)
        for number in range(images):
            present = [name for name in FINDINGS if generator.random() < 0.4]
            draw(present, generator, tint).save(path := root / site / f"{number:03}.png")
            rows.append({"path": path} | {name: int(name in present) for name in labelled})
        write_sheet(root / site / "sheet.csv", ["path", *labelled], rows)
        everything += [row | {"site": site} for row in rows]
    write_sheet(root / "all.csv", ["path", "site", *FINDINGS], everything)
    return root


def write_sheet(path, titles, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, titles)
        writer.writeheader()
        writer.writerows(rows)
