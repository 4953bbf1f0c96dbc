"""Filling, parsing and seeded sampling of text templates such as "{person} owes {amount}"."""

import re
import tomllib
from collections.abc import Container, Mapping, Sequence
from functools import cache, lru_cache
from importlib.resources import files
from random import Random

from atmem_datascope.phone import apps
from atmem_datascope.phone.schema import FieldValues

Vocabulary = Mapping[str, Sequence[str]]

_VARIABLE_PATTERN = re.compile(r"\{(\w+)\}")
_PLACEHOLDER_PATTERN = re.compile(r"\{(\w+)\}|<(\d+)\.\.(\d+)>")
_VOWEL_SUBSTITUTIONS = {"a": "e", "e": "a", "i": "y", "o": "u", "u": "o"}


def list_variables(*templates: str) -> tuple[str, ...]:
    """Return the variable names in `templates`, in order of first occurrence."""
    return tuple(
        dict.fromkeys(
            name for template in templates for name in _VARIABLE_PATTERN.findall(template)
        )
    )


def fill_template(template: str, values: FieldValues) -> str:
    """Substitute `values` into `template`, leaving unknown variables unchanged."""
    return _VARIABLE_PATTERN.sub(lambda match: values.get(match[1], match[0]), template)


def fill_templates(templates: FieldValues, values: FieldValues) -> dict[str, str]:
    return {name: fill_template(template, values) for name, template in templates.items()}


def parse_template(template: str, text: str, known_values: FieldValues) -> dict[str, str] | None:
    """Extract the variables not in `known_values` from `text`, or return None on a mismatch."""
    names = _list_variables_cached(template)
    bindings = tuple([(name, known_values[name]) for name in names if name in known_values])
    match = _compile_template(template, bindings).fullmatch(text)
    return match.groupdict() if match else None


_list_variables_cached = lru_cache(maxsize=4096)(list_variables)


@lru_cache(maxsize=4096)
def _compile_template(template: str, known_values: tuple[tuple[str, str], ...]) -> re.Pattern[str]:
    subpatterns = {name: re.escape(value) for name, value in known_values}
    parts = _VARIABLE_PATTERN.split(template)
    parts[::2] = map(re.escape, parts[::2])
    for index in range(1, len(parts), 2):
        name = parts[index]
        parts[index] = subpatterns.get(name, f"(?P<{name}>.+?)")
        subpatterns.setdefault(name, f"(?P={name})")
    return re.compile("".join(parts))


@cache
def _load_vocabulary() -> Vocabulary:
    options = {
        "category": apps.CATEGORIES,
        "priority": apps.PRIORITIES,
        "course": apps.COURSES,
        "genre": apps.GENRES,
        "days": apps.ALARM_REPEAT_OPTIONS,
        "aisle": apps.AISLES,
        "shelf": apps.SHELVES,
        "sport": apps.SPORTS,
        "place_kind": apps.PLACE_KINDS,
    }
    return (
        tomllib.loads(files("atmem_datascope").joinpath("words.toml").read_text("utf-8")) | options
    )


class ValueGenerator:
    """A seeded sampler of variables. `new_phone` and `phone2` use the vocabulary of `phone`."""

    def __init__(self, random: Random, extra_vocabulary: Vocabulary) -> None:
        self._random = random
        self._vocabulary = {**_load_vocabulary(), **extra_vocabulary}

    def sample_value(self, name: str) -> str:
        """Sample a value for the variable `name`, or raise `ValueError` if it has no vocabulary."""
        options = self._vocabulary.get(name) or self._vocabulary.get(
            name.rstrip("0123456789").split("_", 1)[-1]
        )
        if not options:
            raise ValueError(
                f"There are no words for {{{name}}}. Give the recipe words={{{name!r}: [...]}}."
            )
        return self.expand_template(self._random.choice(options))

    def expand_template(self, template: str) -> str:
        """Replace each {variable} and <low..high> range in `template` with a sampled value."""
        return _PLACEHOLDER_PATTERN.sub(self._sample_placeholder, template)

    def sample_unused_value(self, name: str, used_values: Container[str]) -> str:
        """Sample a value not in `used_values`. After 40 attempts, return the last sample."""
        for _ in range(40):
            if (value := self.sample_value(name)) not in used_values:
                break
        return value

    def misspell_value(self, value: str) -> str:
        """Return `value` with one vowel replaced or one letter doubled."""
        lowercase_indexes = [index for index, letter in enumerate(value) if letter.islower()]
        if not lowercase_indexes:
            return value + "2"
        edit_index = self._random.choice(lowercase_indexes)
        return (
            value[:edit_index]
            + _VOWEL_SUBSTITUTIONS.get(value[edit_index], value[edit_index] * 2)
            + value[edit_index + 1 :]
        )

    def _sample_placeholder(self, match: re.Match[str]) -> str:
        if match[1]:
            return self.sample_value(match[1])
        return str(self._random.randint(int(match[2]), int(match[3]))).zfill(len(match[2]))
