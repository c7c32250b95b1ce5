"""The documented Python API and the `Gap.reason` metric labels keep their names.

Each line of `python-api.txt` is an exported name or one of its attributes, with the parameters of a callable.
"""

import ast
import inspect
from annotationlib import Format

import tasktap

from support.paths import FIXTURES_DIRECTORY, REPOSITORY_ROOT

API_LINES = (FIXTURES_DIRECTORY / "python-api.txt").read_text().splitlines()


def list_attributes(owner):
    """Return the class attributes of `owner`, and those that its methods or dataclass fields assign."""
    names = set(dir(owner))
    for base in owner.__mro__:
        names.update(getattr(base, "__static_attributes__", ()))
        names.update(getattr(base, "__dataclass_fields__", ()))
    return names


def test_every_exported_name_is_pinned():
    pinned_names = {line.partition("(")[0].partition(".")[0] for line in API_LINES}
    assert pinned_names == set(tasktap.__all__)


def test_documented_attributes_exist():
    for line in API_LINES:
        export_name, _, attribute = line.partition("(")[0].partition(".")
        exported = getattr(tasktap, export_name)
        if attribute:
            assert attribute in list_attributes(exported), line


def test_documented_parameters_keep_their_names_and_positions():
    for line in API_LINES:
        path, _, parameter_text = line.partition("(")
        if not parameter_text:
            continue
        function = tasktap
        for name in path.split("."):
            function = getattr(function, name)
        parameters = inspect.signature(function, annotation_format=Format.STRING).parameters
        positional_names = [
            name
            for name, parameter in parameters.items()
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and name != "self"
        ]
        positional_text, _, keyword_text = parameter_text.removesuffix(")").replace(",", " ").partition("*")
        expected_names = positional_text.split()
        assert positional_names[: len(expected_names)] == expected_names, line
        assert set(keyword_text.split()) <= set(parameters), line


def test_gap_reasons_keep_their_text():
    """Each reason is a label value of the loss metrics, and is stored in recordings."""
    missing_reasons = set((FIXTURES_DIRECTORY / "gap-reasons.txt").read_text().splitlines())
    for directory in ("pipeline", "schemas", "workers"):
        for path in (REPOSITORY_ROOT / directory).rglob("*.py"):
            source = path.read_text()
            # Parsing is slow, so skip the files that lack even the start of a reason.
            if any(reason[:20] in source for reason in missing_reasons):
                nodes = ast.walk(ast.parse(source))
                missing_reasons -= {node.value for node in nodes if isinstance(node, ast.Constant)}
    assert missing_reasons == set()
