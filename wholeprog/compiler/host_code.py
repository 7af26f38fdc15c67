"""Sets aside the host's half of a .cu file, which NVRTC cannot compile.

The compiler is the judge: a declaration goes only if it has an error and nothing marks it as the device's.
If device code needed it after all, that is the next error. What goes is blanked, which keeps every line's
number.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from wholeprog.compiler.sources import Sources

_TOKEN = re.compile(
    r"""(?sxm)
    (?P<directive> ^[ \t]*\# (?: /\*.*?\*/ | "(?:\\.|[^"\\\n])*" | //[^\n]* | \\\n | [^\n] )* )
    | (?P<comment> //(?:\\\n|[^\n])* | /\*.*?\*/ )
    | (?:u8|[uUL])?R"(?P<fence>[^\s(]*)\(.*?\)(?P=fence)"
    | "(?:\\.|[^"\\\n])*" | '(?:\\.|[^'\\\n])*' | \d[\w']* | \w+ | <<< | \S
    """
)
_DEFINE = re.compile(r"\s*#\s*define\s+(\w+)(.*)", re.DOTALL)
_ERROR = re.compile(r"(?m)^(.+?)\((\d+)\): error\b.*")
_QUOTED_NAME = re.compile(r'"(\w+)"')
_DEVICE_MARKS = frozenset({"__global__", "__device__", "__constant__", "__shared__", "__managed__"})
_HOST_SIGNS = re.compile(r"host function|__host__ function|kernel launch|host variable")

# These match what stands before a declaration's first brace, with a space between its tokens.
_SCOPE = re.compile(r'(.* )?(namespace( [\w: ]+)?|extern "C(\+\+)?")')
_FUNCTION = re.compile(r".* \)( (const|noexcept|override|final|try|&))*( - > .*| : [^:].*)?")
_CLASS = re.compile(r"\b(struct|class|union|enum)\b")
_SPECIALIZATION = re.compile(r"template < (> |.*> (struct|class|union) [\w: ]+ <)")
_CLOSERS = {"(": ")", "[": "]", "{": "}"}


@dataclass(frozen=True)
class _Declaration:
    """Attributes:
    heading: the tokens before its first brace, or nothing if it has none.
    body: the tokens inside those braces.
    """

    tokens: Sequence[re.Match[str]]
    heading: str
    body: Sequence[re.Match[str]]

    @property
    def words(self) -> set[str]:
        return {token[0] for token in self.tokens}

    @property
    def is_function(self) -> bool:
        return bool(_FUNCTION.fullmatch(self.heading))

    @property
    def may_be_overridden(self) -> bool:
        """Whether a kernel that uses it would quietly take another overload or the primary template."""
        if self.is_function:
            return "constexpr" in self.heading.split()
        return bool(_SPECIALIZATION.match(" ".join(token[0] for token in self.tokens)))

    def touches(self, line: range) -> bool:
        return self.tokens[0].start() < line.stop and line.start < self.tokens[-1].end()


@dataclass(frozen=True)
class SetAside:
    """The words of a declaration that went, and the error for which it did."""

    words: set[str]
    error: str


def has_host_code(sources: Sources, log: str) -> bool:
    return bool(_HOST_SIGNS.search(log)) or any("<<<" in text for text in sources.texts)


def without_host_code(sources: Sources, options: Sequence[str], log: str) -> tuple[Sources, list[SetAside]]:
    """The sources without the host's declarations that the log complains of."""
    texts = {sources.name: sources.text, **sources.headers}
    marks = _device_marks([*sources.texts, *(f"#define {o[2:]}" for o in options if o.startswith("-D"))])
    errors: dict[str, dict[int, str]] = {}
    for error in _ERROR.finditer(log):
        errors.setdefault(error[1], {}).setdefault(int(error[2]), error[0])

    gone = []
    for name in texts.keys() & errors.keys():
        text, characters = texts[name], list(texts[name])
        declarations, lines = list(_declarations(_code_tokens(text))), _line_spans(text)
        for number, error_text in errors[name].items():
            for culprit in _culprits(declarations, lines.get(number, range(0)), marks):
                gone.append(SetAside(culprit.words, error_text))
                for token in culprit.tokens:
                    characters[token.start() : token.end()] = re.sub(r"[^\n]", " ", token[0])
        texts[name] = "".join(characters)
    return replace(sources, text=texts.pop(sources.name), headers=texts), gone


def first_causes(log: str, gone: Sequence[SetAside]) -> str:
    """The errors in those declarations that went and that the device's code turned out to name."""
    missed = set(_QUOTED_NAME.findall(log))
    return "".join(dict.fromkeys(f"{each.error}\n" for each in gone if each.words & missed))


def _device_marks(texts: Sequence[str]) -> set[str]:
    """CUDA's own words, and every macro that stands for one."""
    directives = (token[0] for text in texts for token in _TOKEN.finditer(text) if token["directive"])
    macros = [(m[1], set(re.findall(r"\w+", m[2]))) for m in map(_DEFINE.match, directives) if m]
    marks = set(_DEVICE_MARKS)
    while more := {name for name, words in macros if words & marks} - marks:
        marks |= more
    return marks


def _code_tokens(text: str) -> list[re.Match[str]]:
    return [token for token in _TOKEN.finditer(text) if not (token["directive"] or token["comment"])]


def _line_spans(text: str) -> dict[int, range]:
    """Where each line is, by the number that the compiler gives it."""
    spans, number = {}, 1
    for line in re.finditer(r"(?m)^.*$", text):
        spans[number] = range(*line.span())
        renumbered = re.fullmatch(r"#line (\d+)", line[0])
        number = int(renumbered[1]) if renumbered else number + 1
    return spans


def _culprits(declarations: Sequence[_Declaration], line: range, marks: set[str]) -> Iterator[_Declaration]:
    for declaration in declarations:
        if not declaration.touches(line):
            continue
        # A class keeps its data and its virtual functions, which make its layout.
        members = () if declaration.is_function else _declarations(declaration.body)
        methods = [each for each in members if each.is_function and each.touches(line)]
        if methods and all(_is_the_hosts(each, {*marks, "virtual"}) for each in methods):
            yield from methods
        elif _is_the_hosts(declaration, marks):
            yield declaration


def _is_the_hosts(declaration: _Declaration, marks: set[str]) -> bool:
    return declaration.words.isdisjoint(marks) and not declaration.may_be_overridden


def _declarations(tokens: Sequence[re.Match[str]]) -> Iterator[_Declaration]:
    """Those of one scope, and of the namespaces in it. They stop where brackets do not pair up."""
    words = [token[0] for token in tokens]
    start = position = 0
    heading, body = "", tokens[:0]
    while position < len(words):
        word, opened = words[position], position
        if word in _CLOSERS and (position := _partner(words, opened)) == len(words):
            return
        position += 1
        if word == "{" and not heading:
            heading, body = " ".join(words[start:opened]), tokens[opened + 1 : position - 1]
        is_access_label = word == ":" and words[opened - 1] in ("public", "protected", "private")
        if word == "{" and _SCOPE.fullmatch(heading) and "using" not in words[start:opened]:
            yield from _declarations(body)
        elif word == ";" or (word == "{" and _ends_at_brace(heading, words[position : position + 1])):
            yield _Declaration(tokens[start:position], heading, body)
        elif not is_access_label:
            continue
        start, heading, body = position, "", tokens[:0]


def _ends_at_brace(heading: str, following: list[str]) -> bool:
    may_declare_variable = _CLASS.search(heading) and not _FUNCTION.fullmatch(heading)
    return not may_declare_variable and following not in ([";"], [","], ["{"], ["("], ["catch"])


def _partner(words: list[str], opened: int) -> int:
    """Where a bracket closes, or the end if it never does."""
    depth, opener = 0, words[opened]
    for position in range(opened, len(words)):
        depth += (words[position] == opener) - (words[position] == _CLOSERS[opener])
        if not depth:
            return position
    return len(words)
