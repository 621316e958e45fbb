"""A job file's YAML as plain values, without the guesses and accidents that YAML allows."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from prestomap.pipeline.errors import JobError

_LARGEST_BYTES = 1_000_000
_MOST_VALUES = 200_000
_DEEPEST = 20
_NO_BREAK_SPACE = "\u00a0"
_TAG = "tag:yaml.org,2002:"
_NONE = re.compile(r"none$", re.IGNORECASE)
# Where null switches something off, so that a forgotten value must not be taken for it.
_NULL_IS_A_CHOICE = re.compile(r"cube\.keep|sources\.(s2|s1|weather|dem)|samples\.landcover|.*\.assets\.[^.]+")


class _Loader(yaml.SafeLoader):
    """Leaves every value as the text that was typed.

    YAML's own guesses would turn the class `no` into false and the code `010` into 8. The schema knows each type.
    """

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def _as_text(loader: _Loader, node: yaml.ScalarNode) -> str:
    return str(loader.construct_scalar(node))


# Also where the file names a type, as in `!!int 010`.
for _type in ("bool", "int", "float", "timestamp", "binary"):
    _Loader.add_constructor(_TAG + _type, _as_text)


class _Dumper(yaml.SafeDumper):
    """Quotes `none`, as it does whatever else could be taken for null."""


_Dumper.add_implicit_resolver(_TAG + "null", _NONE, list("nN"))


class _Value(NamedTuple):
    """A node, the keys that lead to it, and the line of the last of them."""

    node: yaml.Node
    keys: tuple[str, ...]
    line: int


def as_yaml(content: dict[str, Any]) -> str:
    """Text that `read_yaml` reads as the same values."""
    return yaml.dump(content, Dumper=_Dumper, allow_unicode=True, sort_keys=False)


def read_yaml(path: Path) -> Any:
    content = _read_bytes(path)
    try:
        loader = _Loader(content)
        root = loader.get_single_node()
        if root is None:
            return None
        _check(root, path)
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise JobError(f"{path}{line}: {_syntax_problem(error, content)}. Mend the YAML there.") from None
    except yaml.reader.ReaderError as error:
        if error.encoding == "unicode":
            raise JobError(f"{path} has the control character U+{error.character:04X}. Remove it.") from None
        raise JobError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, OverflowError):
        raise JobError(f"{path} has a \\U that names no character. Put Windows paths in single quotes.") from None
    except RecursionError:
        raise _nested_too_deeply(path) from None


def _read_bytes(path: Path) -> bytes:
    try:
        if path.stat().st_size > _LARGEST_BYTES:
            raise JobError(f"{path} is larger than 1 MB, so it is no job file. `prestomap init` writes one.")
        return path.read_bytes()
    except OSError as error:
        raise JobError(f"{path} cannot be read ({error.strerror}). `prestomap init` writes a job file.") from None


def _syntax_problem(error: yaml.MarkedYAMLError, content: bytes) -> str:
    problem = str(error.problem)
    if "'\\t'" in problem:
        problem = "a tab is used; indent with spaces"
    if "'`'" in problem:
        problem = "a ` is used; remove any lines of ``` that were copied with the job"
    if "escape" in problem:
        problem += "; put Windows paths in single quotes"
    if _NO_BREAK_SPACE.encode() in content:
        problem += "; the file has no-break spaces, as copied text often does, so retype its spaces"
    return problem


def _nested_too_deeply(path: Path) -> JobError:
    return JobError(
        f"{path} is nested more than {_DEEPEST} deep, or a section holds itself. Check its brackets and `*`."
    )


def _check(root: yaml.Node, path: Path) -> None:
    for count, value in enumerate(_values(_Value(root, (), 1), path)):
        if count > _MOST_VALUES:
            raise JobError(f"{path} has over {_MOST_VALUES:,} values once each `*` is filled in. Use fewer.")
        problem = _accident(value) if isinstance(value.node, yaml.ScalarNode) else None
        if problem:
            raise JobError(f"{path}, line {value.line}: {problem}.")


def _values(parent: _Value, path: Path, depth: int = 0) -> Iterator[_Value]:
    """This value and all within it. On the way, keys are checked and made text, so that `null` can name a class."""
    if depth > _DEEPEST:
        raise _nested_too_deeply(path)
    yield parent
    if isinstance(parent.node, yaml.SequenceNode):
        for node in parent.node.value:
            yield from _values(_Value(node, (*parent.keys, "-"), node.start_mark.line + 1), path, depth + 1)
    if isinstance(parent.node, yaml.MappingNode):
        _check_keys(parent.node, path)
        for key, node in parent.node.value:
            if key.tag == _TAG + "null":
                key.tag = _TAG + "str"
            keys = parent.keys if key.tag == _TAG + "merge" else (*parent.keys, key.value)
            yield from _values(_Value(node, keys, key.start_mark.line + 1), path, depth + 1)


def _check_keys(mapping: yaml.MappingNode, path: Path) -> None:
    seen = set()
    for key, _ in mapping.value:
        place = f"{path}, line {key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode):
            raise JobError(f"{place}: a key is in brackets. Give each by itself, as in {{oat: cereal, rye: cereal}}.")
        if key.value.strip() in seen:
            raise JobError(f"{place}: `{key.value}` is given twice. Remove one.")
        seen.add(key.value.strip())


def _accident(value: _Value) -> str | None:
    """What is wrong with a single value that YAML reads otherwise than its writer may have meant."""
    text = value.node.value
    name = ".".join(value.keys)
    is_forgotten = value.node.tag == _TAG + "null" and not text
    is_new_class = len(value.keys) == 4 and value.keys[0] == "maps" and value.keys[2] == "classes"
    is_unquoted = isinstance(value.node, yaml.ScalarNode) and not value.node.style
    if is_forgotten and is_new_class:
        return f"`{name}` has no value. Give each class one, as in {{oat: cereal, rye: cereal}}, or null to ignore it"
    if is_forgotten and _NULL_IS_A_CHOICE.fullmatch(name):
        return f"`{name}` has no value. Remove the key for its default, or write null to do without"
    if is_new_class and is_unquoted and _NONE.match(text):
        return f"`{name}` is {text}. Write null to ignore those labels, or '{text}' in quotes if that is their new name"
    if re.search(r"[\x00\ud800-\udfff]", text + name):
        return "a backslash makes a character that no name can hold. Put Windows paths in single quotes"
    return None
