"""Sheets that give each image's patient a sex and an age, as people type them."""

import csv

from fedsight.core.seeds import derive_generator
from tests.support.findings import write_sheet

SPELLINGS = {"female": ("female", "female", "Female"), "male": ("male", "male", "Male ")}


def read_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def rows_of(folder):
    """Return a row for each image in SITE/CLASS/ or CLASS/."""
    paths = sorted(folder.rglob("*.png"))
    return [{"path": p, "label": p.parent.name, "site": p.parents[1].name} for p in paths]


def write_people(path, rows):
    """Write the rows with the two columns. One patient in ten has no age."""
    generator, people = derive_generator(0, "people"), []
    for row in rows:
        sex = generator.choice(SPELLINGS[generator.choice([*SPELLINGS])])
        years = generator.integers(20, 96)
        age = "NA" if generator.random() < 0.1 else "90+" if years >= 90 else f"{years},5"
        people.append(row | {"sex": sex, "age": age})
    write_sheet(path, [*people[0]], people)
    return path


def is_in(row, column, name, subgroup):
    """Tell whether a row of such a sheet belongs to a subgroup."""
    if row[column] == "NA" or not subgroup.band:
        return row[column].strip().lower() == name.lower().replace("(not given)", "na")
    low, high = subgroup.band
    return (low or 0) <= float(row[column].strip("+").replace(",", ".")) < (high or 200)
