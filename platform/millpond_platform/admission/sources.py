"""Matches the sources in a job's recipe to its uploads."""

from collections.abc import Sequence
from pathlib import Path

from millpond_platform.common.errors import RecipeError
from millpond_platform.common.sources import SIDES, DataSource, Side
from millpond_platform.spec.job import JobData
from millpond_platform.spec.recipe import Recipe


def sources_by_path(
    recipe: Recipe, data: JobData, paths: Sequence[Sequence[Path]]
) -> dict[tuple[Side, Path], DataSource]:
    """Returns each file's source. `paths` has where the files of each side were put."""
    found: dict[tuple[Side, Path], DataSource] = {}
    for side, files, places in zip(SIDES, data.sides, paths, strict=True):
        ids, end = tuple(file.id for file in files), 0
        for source in (recipe.millpond.sources or {}).get(side, ()):
            count = len(source.files)
            starts = (at for at in range(end, len(ids)) if ids[at : at + count] == source.files)
            if (start := next(starts, None)) is None:
                raise RecipeError(
                    f"millpond.sources.{side} names {source.files[0]}, but the job's files do not "
                    "have that source in that order. Remove it from the recipe."
                ).at("recipe.millpond.sources")
            own = source.model_dump(exclude={"files"})
            named, end = DataSource.model_validate({"name": files[start].name} | own), start + count
            found |= {(side, path): named for path in places[start:end]}
    return found
