"""Where the declarations and statements of a C++ file begin and end, for `host_code` to cut along.

This reads brackets and semicolons, not meaning. The compiler judges what is left after a cut.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

Token = re.Match[str]

_TOKEN = re.compile(
    r"""(?sxm)
    (?P<directive> ^[ \t]*\# (?: /\*.*?\*/ | "(?:\\.|[^"\\\n])*" | //[^\n]* | \\\n | [^\n] )* )
    | (?P<comment> //(?:\\\n|[^\n])* | /\*.*?\*/ )
    | (?:u8|[uUL])?R"(?P<fence>[^\s(]*)\(.*?\)(?P=fence)"
    | "(?:\\.|[^"\\\n])*" | '(?:\\.|[^'\\\n])*' | \d[\w']* | \w+ | <<< | :: | \S
    """
)
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_CLASS_WORDS = ("struct", "class", "union", "enum")
_CONTROL_WORDS = ("if", "for", "while", "switch", "catch")
_NOT_NAMES = frozenset({"alignas", "decltype", "sizeof", "static_assert", "final", "void", "int", "operator"})

# These match what stands before a declaration's first brace, with a space between its tokens.
_SCOPE = re.compile(r'(.* )?(namespace( [\w: ]+)?|extern "C(\+\+)?")')
_FUNCTION = re.compile(r".* \)( (const|noexcept|override|final|try|&))*( - > .*| : .*)?")


def code_tokens(text: str) -> list[Token]:
    return [token for token in _TOKEN.finditer(text) if not (token["directive"] or token["comment"])]


def directives(text: str) -> list[Token]:
    return [token for token in _TOKEN.finditer(text) if token["directive"]]


def words_of(tokens: Sequence[Token]) -> list[str]:
    return [token[0] for token in tokens]


@dataclass(frozen=True)
class CxxDeclaration:
    """One declaration of a namespace or class.

    Attributes:
        heading: the tokens before its first brace with a space between each, or nothing if it has no brace.
        body: the tokens inside its last pair of braces.
        namespace: the headings of the namespaces that it lies in.
    """

    tokens: Sequence[Token]
    heading: str
    body: Sequence[Token]
    namespace: str

    @property
    def is_function(self) -> bool:
        """Whether it defines one."""
        return self.tokens[-1][0] == "}" and bool(_FUNCTION.fullmatch(self.heading))

    @property
    def is_class(self) -> bool:
        return not self.is_function and not set(_CLASS_WORDS).isdisjoint(self.heading.split())


def declarations(tokens: Sequence[Token], namespace: str = "") -> Iterator[CxxDeclaration]:
    """Those of one scope, and of the namespaces in it. They stop where brackets do not pair up."""
    words = words_of(tokens)
    start = position = 0
    heading, body = "", tokens[:0]
    while position < len(words):
        word, opened = words[position], position
        if word in _CLOSERS and (position := _partner(words, opened)) == len(words):
            return
        position += 1
        if word == "{":
            heading, body = heading or " ".join(words[start:opened]), tokens[opened + 1 : position - 1]
        is_access_label = word == ":" and words[opened - 1] in ("public", "protected", "private")
        if word == "{" and _SCOPE.fullmatch(heading) and "using" not in words[start:opened]:
            yield from declarations(body, namespace + heading * ("namespace" in heading))
        elif word == ";" or (word == "{" and _ends_at_brace(heading, words[position : position + 1])):
            yield CxxDeclaration(tokens[start:position], heading, body, namespace)
        elif not is_access_label:
            continue
        start, heading, body = position, "", tokens[:0]


def _ends_at_brace(heading: str, following: list[str]) -> bool:
    if _FUNCTION.fullmatch(heading) and not re.search(r"= (\w+ )*\[", heading):  # which would be a lambda
        return following not in ([","], ["{"], ["catch"])
    is_class = not set(_CLASS_WORDS).isdisjoint(heading.split())
    return not is_class and following not in ([";"], [","], ["{"], ["("])


def _partner(words: Sequence[str], opened: int) -> int:
    """Where a bracket closes, or the end if it never does."""
    depth, opener = 0, words[opened]
    for position in range(opened, len(words)):
        depth += (words[position] == opener) - (words[position] == _CLOSERS[opener])
        if not depth:
            return position
    return len(words)


def declared_names(tokens: Sequence[Token]) -> list[str]:
    """The names that a declaration brings into its scope. Most statements bring none."""
    words = words_of(tokens)
    names: list[str] = []
    position = angles = 0
    in_initializer = False
    while position < len(words):
        word, after = words[position], words[position + 1 : position + 4]
        before = words[position - 1] if position else ""
        if word == "{" and "enum" in words[:position] and {"class", "struct"}.isdisjoint(words[:position]):
            names += re.findall(r"[{,] ([A-Za-z_]\w*)", " ".join(words[position : _partner(words, position)]))
        elif word == "(" and after[:1] == ["*"] and after[2:] == [")"] and not in_initializer:
            names.append(after[1])  # a pointer to a function
        if word in _CLOSERS:
            position = _partner(words, position)
        elif word == "<" or (word == ">" and angles):
            angles += 1 if word == "<" else -1
        elif word in "=," and not angles:
            in_initializer = word == "="
        elif word.isidentifier() and not (angles or in_initializer or word in (*_NOT_NAMES, *_CLASS_WORDS)):
            follows_a_type = before.isidentifier() or before in ("*", "&", ">", ",", "}")
            is_named_by_using = before == "::" and words[0] == "using"
            ends_a_declarator = after and after[0] in ("=", ";", ",", "[", "{", "(", ":", "final")
            if (follows_a_type or is_named_by_using) and ends_a_declarator:
                names.append(word)
        position += 1
    declares_nothing = words[:2] == ["using", "namespace"] or words[0] in (
        "return",
        "delete",
        "throw",
        "goto",
    )
    return [] if declares_nothing else list(dict.fromkeys(names))


@dataclass(frozen=True)
class CxxStatement:
    """One statement of a function.

    Attributes:
        own: those of its tokens that lie in none of its `inner` statements: a loop's heading, for example.
    """

    tokens: Sequence[Token]
    own: Sequence[Token]
    inner: Sequence[CxxStatement] = ()


def statements(tokens: Sequence[Token]) -> list[CxxStatement]:
    """Those of a block, from the tokens between its braces. Labels are left out."""
    words, found, position = words_of(tokens), [], 0
    while position < len(words):
        statement, position = _statement(tokens, words, position)
        found.append(statement)
    return found


def _statement(tokens: Sequence[Token], words: list[str], start: int) -> tuple[CxxStatement, int]:
    """The statement that begins at `start`, and where the next one does."""
    while words[start : start + 1] in (["case"], ["default"]) and ":" in words[start:]:
        start = words.index(":", start) + 1
    if words[start : start + 1] == ["{"]:
        end = _partner(words, start)
        return CxxStatement(tokens[start : end + 1], (), statements(tokens[start + 1 : end])), end + 1

    if words[start : start + 1] and words[start] in (*_CONTROL_WORDS, "do", "try"):
        own: list[Token] = []
        inner, end = [], start
        while True:  # A chain of `else if` is one statement, so that a long one does not recurse.
            word = words[end]
            body = end + 1
            if word in _CONTROL_WORDS and "(" in words[end : end + 3]:
                body = _partner(words, words.index("(", end)) + 1
            own += tokens[end:body]
            if word == "else" and words[body : body + 1] == ["if"]:
                end = body
                continue
            part, end = _statement(tokens, words, body)
            inner.append(part)
            sequel = {"if": "else", "do": "while", "try": "catch", "catch": "catch"}.get(word)
            if words[end : end + 1] != [sequel]:
                return CxxStatement(tokens[start:end], own, inner), end

    end = start
    while end < len(words) and words[end] != ";":
        end = (_partner(words, end) if words[end] in _CLOSERS else end) + 1
    return CxxStatement(tokens[start : end + 1], tokens[start : end + 1]), end + 1
