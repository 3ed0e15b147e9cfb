"""Small data folders that a pretrained model can learn."""

import numpy as np
from PIL import Image, ImageDraw

from fedsight.core.seeds import derive_generator

CLASSES = ("disc", "ring", "stripes")
RESNET = "timm/resnet18.a1_in1k"
DINO = "facebook/dinov2-small"


def draw(class_name, generator, tint):
    pixels = generator.normal(tint, 12, (32, 32, 3)).clip(0, 255).astype(np.uint8)
    image = Image.fromarray(pixels)
    pen = ImageDraw.Draw(image)
    x, y = generator.integers(2, 8, 2).tolist()
    if class_name == "disc":
        pen.ellipse((x, y, x + 22, y + 22), fill="black")
    elif class_name == "ring":
        pen.ellipse((x, y, x + 22, y + 22), outline="black", width=2)
    else:
        for row in range(y, 32, 6):
            pen.line((0, row, 32, row), fill="black", width=2)
    return image


def write_classes(folder, per_class, classes=CLASSES, looks_like=None):
    generator = derive_generator(0, folder.name)
    tint = generator.integers(150, 240, 3)
    if looks_like:
        tint = derive_generator(0, looks_like).integers(150, 240, 3)
    for class_name in classes:
        (folder / class_name).mkdir(parents=True)
        for number in range(per_class):
            draw(class_name, generator, tint).save(folder / class_name / f"{number:03}.png")
    return folder


def write_sites(root, per_class_by_site):
    for site, per_class in per_class_by_site.items():
        write_classes(root / site, per_class)
    return root


def touch_images(root, *relative_paths):
    """Make files that have distinct contents and are never decoded."""
    for relative in relative_paths:
        (root / relative).parent.mkdir(parents=True, exist_ok=True)
        (root / relative).write_text(relative)
    return root
