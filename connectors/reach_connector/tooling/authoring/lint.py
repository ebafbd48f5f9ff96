"""Find problems that make a valid connector's tools hard for an agent to find or use."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from reach.protocol.tool import ToolSpec, compile_schema
from reach_connector.manifest.backend import ManifestBackend
from reach_connector.service.service import Service
from reach_connector.tooling.authoring.examples import find_invalid_examples
from reach_connector.tooling.authoring.import_header import read_header

# Chinese and Japanese have no spaces, so each character bigram counts as a word.
WORD = re.compile(r"(?=([\u3040-\u9fff]{2}))|([^\W\u3040-\u9fff]+)")
MIN_DESCRIPTION_WORDS = 5
MIN_DUPLICATE_SIMILARITY = 0.8
# An import copies descriptions and reply schemas from its source document, so it cannot fix these.
UPSTREAM_RULES = ("thin_description", "undescribed_parameter", "near_duplicate", "untrimmed")


@dataclass(frozen=True)
class LintFinding:
    level: Literal["error", "warning"]
    rule: str
    tool: str
    message: str
    line: int | None = None


def split_terms(text: str) -> list[str]:
    return [pair or word for pair, word in WORD.findall(text.casefold())]


def is_imported(service: Service) -> bool:
    return service.manifest is not None and read_header(service.manifest.source.content) is not None


def lint_service(service: Service, *, include_upstream: bool = False) -> list[LintFinding]:
    """Return the findings for `service`. Raise InvalidInput if a WSDL or proto file does not match its manifest.

    For an imported manifest, UPSTREAM_RULES apply only if `include_upstream` is set.
    """
    if isinstance(service.backend, ManifestBackend):
        service.backend.prepare()
    tools = service.spec.tools
    findings = [(index, *finding) for index, tool in enumerate(tools) for finding in _check_tool(tool)]
    findings += [(index, "near_duplicate", ("description",), text) for index, text in _find_near_duplicates(tools)]
    index_by_tool_id = {tool.tool_id: index for index, tool in enumerate(tools)}
    findings += [(index_by_tool_id[note.split()[0]], "implied_write", (), note) for note in service.notes]
    if is_imported(service) and not include_upstream:
        findings = [finding for finding in findings if finding[1] not in UPSTREAM_RULES]
    return [
        LintFinding(
            "error" if rule == "bad_probe" else "warning",
            rule,
            tools[index].tool_id,
            message,
            service.manifest.source.find_line(("tools", index, *path)) if service.manifest else None,
        )
        for index, rule, path, message in sorted(findings, key=lambda finding: finding[0])
    ]


def _check_tool(tool: ToolSpec) -> Iterator[tuple[str, tuple[str, ...], str]]:
    if len(split_terms(tool.description)) < MIN_DESCRIPTION_WORDS:
        message = "The description is too thin to be found by; say in a sentence what it does and when to use it."
        yield "thin_description", ("description",), message
    for name, schema in tool.parameters.get("properties", {}).items():
        if not isinstance(schema, dict):
            continue
        if not schema.get("description", "").strip():
            yield "undescribed_parameter", ("parameters", name), f"Describe {name}, so that a model can fill it in."
    for name, example in find_invalid_examples(tool.parameters):
        yield "bad_example", ("parameters", name), f"The example {example!r} would be refused as {name}."
    if tool.returns is None and tool.plan is None:
        yield "untrimmed", (), "Without returns, the backend's whole reply reaches the agent; list the fields it needs."
    if tool.probe and (errors := describe_parameter_errors(tool.parameters, tool.probe.params)):
        yield "bad_probe", ("probe",), f"The probe's params do not fit: {errors}"


def describe_parameter_errors(schema: dict[str, Any], params: dict[str, Any]) -> str:
    return "; ".join(
        ": ".join(filter(None, [".".join(map(str, error.instance_path)), error.message]))
        for error in compile_schema(schema).iter_errors(params)
    )


def _find_near_duplicates(tools: list[ToolSpec]) -> Iterator[tuple[int, str]]:
    word_sets = [set(split_terms(tool.description)) for tool in tools]
    frequency = Counter(word for words in word_sets for word in words)
    indexes_by_word: dict[str, list[int]] = defaultdict(list)
    for index, words in enumerate(word_sets):
        # Prefix filtering: two sets with this Jaccard similarity share one of their rarest words, so not every pair is
        # compared.
        rarest_words = sorted(words, key=lambda word: (frequency[word], word))[
            : int(len(words) * (1 - MIN_DUPLICATE_SIMILARITY) + 1.001)
        ]
        for other_index in sorted({other_index for word in rarest_words for other_index in indexes_by_word[word]}):
            if len(words & word_sets[other_index]) >= MIN_DUPLICATE_SIMILARITY * len(words | word_sets[other_index]):
                yield (
                    index,
                    f"It reads almost like {tools[other_index].tool_id}; say what sets them apart, or merge them.",
                )
                break
        for word in rarest_words:
            indexes_by_word[word].append(index)
