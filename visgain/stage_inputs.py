"""The paths and models that each stage reads by the settings in params.yaml."""

from pathlib import Path

from visgain.settings import IngestSettings, ModelSettings, Settings


def records_read(settings: Settings) -> list[tuple[str, IngestSettings]]:
    """Each with its stage."""
    captions = [(f"align@{name}", own.captions) for name, own in settings.align.items() if own.captions]
    compared = settings.analyse.distribution.items()
    return [
        ("ingest", settings.ingest),
        *captions,
        *((f"distribution@{name}", data) for name, own in compared for data in own.data.values()),
    ]


def paths_read(settings: Settings) -> dict[str, list[Path | None]]:
    """By stage."""
    paths: dict[str, list[Path | None]] = {
        **{f"prepare@{name}": [recipe.source] for name, recipe in settings.prepare.items()},
        **{f"align@{name}": [] for name in settings.align},
        **{f"questions@{name}": [asked.data, asked.images] for name, asked in settings.questions.items()},
        "grade": [settings.grade.assets],
        **{f"distribution@{name}": [] for name in settings.analyse.distribution},
        **{f"swap@{name}": [*own.images.values()] for name, own in settings.analyse.swap.items()},
    }
    for stage, records in records_read(settings):
        paths.setdefault(stage, []).extend([*records.inputs, records.images, *records.image_roots])
    return paths


def models_read(settings: Settings) -> dict[str, list[ModelSettings]]:
    """By the first stage that loads each."""
    aligned = {f"align@{name}": list(own.parts.values()) for name, own in settings.align.items()}
    return aligned | {
        "tune@scorer" if settings.tune else "score": [settings.model],
        "generate_base": [settings.base_model],
    }
