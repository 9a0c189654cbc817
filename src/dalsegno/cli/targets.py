"""Load the ensemble or workflow that a TARGET argument names."""

import sys
import traceback
from dataclasses import replace
from importlib import import_module, util
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from dalsegno.cli.terminal import stdout_reserved
from dalsegno.errors import ValidationError
from dalsegno.failures import classify

if TYPE_CHECKING:
    from dalsegno.pipeline import Pipeline


def load(target: str, store: str | None) -> "Pipeline":
    from dalsegno.chat.chat import Chat, pipeline_of  # the read-only commands don't need the engine
    from dalsegno.pipeline import Pipeline

    source, _, name = target.rpartition(":")
    if not (source and name.isidentifier()):  # no name, or the colon of a Windows drive
        source, name = target, ""
    defined = vars(_import(source))
    loaded_from = (
        f"{Path(source).resolve()}{target.removeprefix(source)}" if source.endswith(".py") else target
    )
    found = {key: pipeline_of(each) for key, each in defined.items() if isinstance(each, Pipeline | Chat)}
    if not found:
        raise ValidationError(
            f"{source} defines no Ensemble or workflow. Assign one to a name at its top level."
        )
    if not name and len(set(found.values())) == 1:
        name = next(iter(found))
    if name not in found:
        choices = " or ".join(f"{source}:{each}" for each in found)
        raise ValidationError(
            f"{source} has {f'no Ensemble or workflow {name!r}' if name else 'several'}. Use {choices}."
        )
    return replace(found[name], store=found[name].store if store is None else store, loaded_from=loaded_from)


def _import(source: str) -> ModuleType:
    is_file = source.endswith(".py")
    path = Path(source).resolve()
    if is_file and not path.is_file():
        raise ValidationError(f"There is no file {source}. Check the path.")
    sys.path.insert(0, str(path.parent if is_file else Path.cwd()))
    try:
        with stdout_reserved():
            return _import_file(path) if is_file else import_module(source)
    except ValidationError:
        raise
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f", line {frames[-1].lineno}," if frames else ""
        raise ValidationError(
            f"{source}{where} can't be loaded: {classify(error).message}\nFix that first."
        ) from None


def _import_file(path: Path) -> ModuleType:
    name = f"_target_{path.stem}" if path.stem in sys.modules else path.stem
    spec = util.spec_from_file_location(name, path)
    assert spec
    assert spec.loader
    sys.modules[name] = module = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def store_of(pipeline: "Pipeline", option: str | None) -> str | None:
    """The `--store` value that a command needs if it does not load the pipeline."""
    return option or (None if pipeline.store is None else pipeline.runs.store.location)
