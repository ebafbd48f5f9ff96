"""Finds the reads that provide the identifiers which another tool of the same service requires.

A resource is named by its stemmed words, so `project_gid`, `/projects` and `listProjects` all refer to `project`.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise

from reach.domain.routing.keywords import stem_words
from reach.domain.routing.tokenization import split_identifier
from reach.domain.routing.types import RoutingEntry

# The relative chance that a provider of each kind is the one that a request needs, before its score is considered.
SEARCH_PRIOR = 1.0  # /projects/search, or /search
LIST_PRIOR = 0.5  # /projects
SUBSET_PRIOR = 0.1  # /projects/archived
NESTED_FACTOR = 0.2  # For a provider that requires an identifier itself, such as /teams/{team_id}/projects.

ANY_RESOURCE = "*"
_IDENTIFIER_WORDS = frozenset({"id", "ids", "gid", "gids", "guid", "uuid", "pk", "sid", "slug", "uri", "uris"})
_SEARCH_WORDS = frozenset({"search", "find", "query", "lookup", "typeahead", "autocomplete"})
_LIST_WORDS = frozenset({"list", "all"})
_SEARCH_PARAMETERS = frozenset({"q", "query", "search", "keyword", "keywords", "name"})
_CURRENT_USER_SEGMENTS = frozenset({"me", "self"})
_TOKEN = re.compile(r"[$€£¥]?[A-Za-z0-9][A-Za-z0-9_-]*")
_DATE_OR_QUANTITY = re.compile(r"[$€£¥].*|\d{1,4}(?:[A-Za-z]{1,2}|(?:-\d{1,4}){1,2})?")
_NUMBERED_WORD = re.compile(r"([A-Za-z]+) #?\d")


@dataclass(frozen=True, slots=True)
class Provider:
    entry: RoutingEntry
    prior: float


class ProviderIndex:
    """The reads that list or search each resource, by service. A change takes time in proportion to its tool."""

    def __init__(self) -> None:
        self._providers: dict[tuple[str, str], dict[str, Provider]] = defaultdict(dict)

    def add_tool(self, entry: RoutingEntry) -> None:
        for resource, prior in find_provided_resources(entry).items():
            self._providers[get_service(entry), resource][entry.key] = Provider(entry, prior)

    def remove_tool(self, entry: RoutingEntry) -> None:
        for resource in find_provided_resources(entry):
            del self._providers[get_service(entry), resource][entry.key]

    def find_providers(self, service: str, resource_names: frozenset[str]) -> list[Provider]:
        """Return the providers of `resource_names` in `service`, by descending prior and then by key."""
        providers = [
            provider
            for resource in (*resource_names, ANY_RESOURCE)
            for provider in self._providers.get((service, resource), {}).values()
        ]
        providers.sort(key=lambda provider: (-provider.prior, provider.entry.key))
        return providers


def find_missing_resources(entry: RoutingEntry, text: str) -> list[frozenset[str]]:
    """Return the names of each resource whose identifier `entry` requires, and `text` does not seem to contain."""
    numbered_resources = {_name_resource(word) for word in _NUMBERED_WORD.findall(text)}  # "task 61"
    missing = [names for names in find_required_resources(entry) if not names & numbered_resources]
    return missing if len(missing) > _count_identifiers(text) else []


def find_required_resources(entry: RoutingEntry) -> list[frozenset[str]]:
    """Return the possible names of the resource, for each identifier in the path or the required parameters."""
    segments = _split_path(entry.path)
    collections = {
        segment[1:-1]: previous for previous, segment in pairwise(["", *segments]) if segment.startswith("{")
    }
    resources = []
    for parameter in sorted({*collections, *_get_required_parameters(entry)}):
        *words, last_word = split_identifier(parameter).split() or [""]
        if last_word in _IDENTIFIER_WORDS:
            names = {" ".join(words), collections.get(parameter, "")} - {""}
            resources.append(frozenset(map(_name_resource, names or _get_subjects(entry))))
    return resources


def find_provided_resources(entry: RoutingEntry) -> dict[str, float]:
    """Return the prior of `entry` for each resource whose identifiers it returns. A write provides none."""
    if entry.writes:
        return {}
    subjects = _get_subjects(entry)
    words = set(split_identifier(f"{entry.tool_id} {entry.path}").split())
    is_search = not _SEARCH_WORDS.isdisjoint(words)
    is_nested = bool(find_required_resources(entry))
    if entry.path:
        segments = _split_path(entry.path)
        if is_nested and segments[-1:] and segments[-1].startswith("{"):
            return {}  # It returns the one object that its identifier selects.
        if segments[-1:] and segments[-1] in _CURRENT_USER_SEGMENTS:
            return {"user": LIST_PRIOR}
    elif not is_search and _LIST_WORDS.isdisjoint(words):
        return {}
    properties = entry.parameters.get("properties")
    takes_query = isinstance(properties, Mapping) and not _SEARCH_PARAMETERS.isdisjoint(properties)
    factor = NESTED_FACTOR if is_nested else 1.0
    priors = dict.fromkeys(subjects[:-1], SUBSET_PRIOR * factor)
    priors |= dict.fromkeys(subjects[-1:], (SEARCH_PRIOR if is_search or takes_query else LIST_PRIOR) * factor)
    if is_search and not subjects:
        return {ANY_RESOURCE: SEARCH_PRIOR * factor}
    return {_name_resource(name): prior for subject, prior in priors.items() for name in (subject, subject.split()[-1])}


def _get_subjects(entry: RoutingEntry) -> list[str]:
    """Return the phrases that may name what `entry` acts on, without verbs that list or search. The last is likeliest.

    They are the path's segments after its last identifier or, without a path, the parts of the tool's id.
    """
    parts = entry.tool_id.split(".")[-2:]
    if entry.path:
        parts = []
        for segment in _split_path(entry.path):
            if not segment.startswith("{"):
                parts.append(segment)
            elif not _IDENTIFIER_WORDS.isdisjoint(split_identifier(segment).split()):
                parts = []
    ignored_words = _SEARCH_WORDS | _LIST_WORDS | {"get", "json"}
    phrases = (" ".join(word for word in split_identifier(part).split() if word not in ignored_words) for part in parts)
    return list(filter(None, phrases))


def get_service(entry: RoutingEntry) -> str:
    return entry.group.partition("/")[0]


def _get_required_parameters(entry: RoutingEntry) -> Iterator[str]:
    required = entry.parameters.get("required")
    return (name for name in (required if isinstance(required, list) else ()) if isinstance(name, str))


def _split_path(path: str) -> list[str]:
    return [segment for segment in path.split("/") if segment]


def _name_resource(phrase: str) -> str:
    return " ".join(stem_words(["person" if word == "people" else word for word in split_identifier(phrase).split()]))


def _count_identifiers(text: str) -> int:
    """Count the tokens of `text` that have at least three digits, and are neither a date nor a quantity."""
    tokens = set(_TOKEN.findall(text))
    return sum(sum(map(str.isdigit, token)) >= 3 and not _DATE_OR_QUANTITY.fullmatch(token) for token in tokens)
