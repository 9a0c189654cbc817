"""The site has every page, and its reference has every public name, with a docstring."""

import inspect
import re
import tomllib
from functools import cached_property
from pkgutil import resolve_name

import griffe
import pytest
from docs.pages import ROOT

# Only dalsegno's own adapters import this one.
INTERNAL = {"dalsegno.workflows.external"}

LISTED = [
    name
    for page in sorted(ROOT.glob("docs/reference/*.md"))
    for name in re.findall(r"^::: (\S+)", page.read_text(encoding="utf-8"), re.M)
]


@pytest.fixture(scope="module")
def source():
    """The package as the site's generator reads it."""
    return griffe.load("dalsegno", search_paths=[ROOT / "src"], resolve_aliases=True, resolve_external=False)


def exports(module):
    if module.path not in INTERNAL:
        yield from (module[name] for name in module.exports or ())
    for child in module.members.values():
        if not child.is_alias and child.is_module:
            yield from exports(child)


def methods(cls):
    """The public methods and properties that dalsegno defines for a class."""
    kinds = (property, cached_property, classmethod, staticmethod)
    return {
        name
        for base in cls.__mro__
        if base.__module__.startswith("dalsegno.")
        for name, member in vars(base).items()
        if not name.startswith("_")
        and name not in inspect.get_annotations(base)  # a field's default may be a function
        and (inspect.isfunction(member) or isinstance(member, kinds))
    }


def is_documented(cls, method):
    """An override may leave its docstring to the method that it overrides."""
    return any(getattr(base, method).__doc__ for base in cls.__mro__ if method in vars(base))


def pages_of(entry):
    if isinstance(entry, str):
        return [entry]
    children = entry.values() if isinstance(entry, dict) else entry
    return [page for child in children for page in pages_of(child)]


def test_the_navigation_has_every_page_once():
    navigation = tomllib.loads((ROOT / ".ci/zensical.toml").read_text())["project"]["nav"]
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
    assert sorted(pages_of(navigation)) == sorted(page.relative_to(ROOT).as_posix() for page in pages)


def test_the_reference_has_every_exported_name(source):
    listed = {source.modules_collection[name].canonical_path for name in LISTED}
    exported = {member.canonical_path for member in exports(source)}
    assert "dalsegno.spec.agent.Agent" in exported
    assert sorted(exported - listed) == []


def test_every_name_in_the_reference_has_a_docstring(source):
    assert [name for name in LISTED if not source.modules_collection[name].docstring] == []


def test_every_public_method_has_a_docstring():
    classes = [each for each in map(resolve_name, LISTED) if inspect.isclass(each)]
    members = [(cls, name) for cls in classes for name in sorted(methods(cls))]
    assert [f"{cls.__name__}.{name}" for cls, name in members if not is_documented(cls, name)] == []
