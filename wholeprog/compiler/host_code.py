"""Sets aside host code that does not compile here, so that the kernels of its file can.

A cut never changes what a kernel means, because it leaves a trap for device code that needed what went:

- a statement becomes inline assembly that no assembler takes, so a kernel that reaches it does not build;
- a type, variable or constant becomes an empty namespace of the same name, so nothing falls back on another
  declaration of that name in an outer scope;
- what has a device mark, a template's specialization and a failing static_assert are never cut.

Every line keeps its number.
"""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from wholeprog.compiler.declarations import (
    CxxDeclaration,
    CxxStatement,
    Token,
    code_tokens,
    declarations,
    declared_names,
    directives,
    statements,
    words_of,
)
from wholeprog.compiler.sources import Sources, without_comments

_DEFINE = re.compile(r"\s*#\s*define\s+(\w+)(.*)", re.DOTALL)
_CONDITIONAL = re.compile(r"\s*#\s*(if|elif|else|endif)")
_ERROR = re.compile(r"(?m)^(\S.*?)\((\d+)\): error\b.*(?:\n .*|\n(?=\n ))*")
_INSTANTIATED_AT = re.compile(r"(?m) at line (\d+)(?: of (.+?))? *$")
_QUOTED_NAME = re.compile(r"""["'](\w+)["']""")
_DEVICE_MARKS = frozenset({"__global__", "__device__", "__constant__", "__shared__", "__managed__"})
_LIBRARY_DEVICE_MARK = re.compile(r"_CCCL_\w+|[A-Z_\d]*(HOST_?DEVICE|_DEVICE)_*")
_HOST_ALGORITHMS = re.compile(r"thrust/(?!complex|pair|tuple|functional|iterator/)|cub/device/")
_SPECIALIZATION = re.compile(r"template < (> |.*> (struct|class|union) [\w: ]+ <)")
_TRAP = "set_aside_in_"

Faults = Mapping[str, Mapping[int, str]]
"""By file and by the offset of a token, why that token does not compile."""


@dataclass(frozen=True)
class SetAside:
    """Something that went.

    Attributes:
        names: what it declared, or the trap that took its place.
        owner: the function or declaration that it was, or was a part of.
    """

    file: str
    line: int
    owner: str
    names: frozenset[str]
    cause: str


def has_host_code(sources: Sources) -> bool:
    """Whether the text launches a kernel, has a main, or includes algorithms that launch their own."""
    if any(map(_HOST_ALGORITHMS.match, sources.outside_headers())):
        return True
    suspects = (text for text in sources.texts if "<<<" in text or "main" in text)
    launches = (re.search(r"<<<|\b(int|void)\s+main\s*\(", without_comments(text)) for text in suspects)
    return any(launches)


def faults_in_log(sources: Sources, log: str) -> Faults:
    """The tokens on each line of the user's that has an error, or that led to one in a library's template."""
    files, errors = sources.files, dict[str, dict[int, str]]()
    for error in _ERROR.finditer(log):
        places = [(error[1], error[2])]
        for line, file in _INSTANTIATED_AT.findall(error[0]):
            places.append((file or error[1], line))
        for file, line in [place for place in places if place[0] in files][:1]:
            errors.setdefault(file, {}).setdefault(int(line), error[0].partition("\n")[0])

    faults = {}
    for file, by_line in errors.items():
        lines = _Lines(files[file])
        numbered = ((token.start(), lines.number(token.start())) for token in code_tokens(files[file]))
        faults[file] = {offset: by_line[line] for offset, line in numbered if line in by_line}
    return faults


def faults_of_absence(sources: Sources, absent: re.Pattern[str]) -> Faults:
    """The uses of names that match `absent`. Knowing these beforehand saves a compilation that would fail."""
    tokens = {file: code_tokens(text) for file, text in sources.files.items()}
    macros = _macros(sources.texts)
    own = set(macros)
    for each in tokens.values():
        own.update(name for declaration in declarations(each) for name in declared_names(declaration.tokens))

    def uses(found: Iterable[Token]) -> Iterator[Token]:
        return (token for token in found if token[0] not in own and absent.match(token.string, token.start()))

    direct = {name for name, body in macros.items() if any(uses(code_tokens(body)))}
    through_macros = _with_macros_for(direct, macros)
    return {
        file: {
            token.start(): f"{token[0]} needs a header that is not installed"
            for token in (*uses(each), *(token for token in each if token[0] in through_macros))
        }
        for file, each in tokens.items()
    }


def undecided_macro(sources: Sources, options: Sequence[str], absent: re.Pattern[str]) -> str | None:
    """Says so if an #if that may matter to a kernel tests a macro that an absent header would define."""
    given = {option[2:].partition("=")[0] for option in options if option.startswith(("-D", "-U"))}
    known, marks = given | set(_macros(sources.texts)), _device_marks(sources, options)
    for file, text in sources.files.items():
        conditionals = [each for each in directives(text) if _CONDITIONAL.match(each[0])]
        for position, directive in enumerate(conditionals):
            tested = re.findall(r"\w+", without_comments(directive[0]))
            name = next((name for name in tested if name not in known and absent.match(name)), None)
            if name and _may_matter(text, directive.start(), _group_end(conditionals[position:]), marks):
                return (
                    f"{file}({_Lines(text).number(directive.start())}): error: this line tests {name}, whose "
                    f"header is not installed. Give its folder with -I, or pass -D{name}=... or -U{name}"
                )
    return None


def _group_end(conditionals: Sequence[Token]) -> int:
    depth = 1
    for directive in conditionals[1:]:
        depth += bool(re.match(r"\s*#\s*if", directive[0])) - bool(re.match(r"\s*#\s*endif", directive[0]))
        if not depth:
            return directive.end()
    return conditionals[-1].end()


def _may_matter(text: str, start: int, end: int, marks: set[str]) -> bool:
    """Anything may but a host function, or a part of one."""
    return bool(re.search(r"#\s*(define|undef|include|pragma)", text[start:end])) or any(
        not each.is_function or not {*marks, "constexpr"}.isdisjoint(each.heading.split())
        for each in declarations(code_tokens(text))
        if each.tokens[0].start() < end and start < each.tokens[-1].end()
    )


def without_faults(
    sources: Sources, options: Sequence[str], faults: Faults, *, whole_bodies: bool = False
) -> tuple[Sources, list[SetAside]]:
    """The sources without the host code that has these faults, and what went.

    A function loses only the statements that it must, so the templates that it launches are still compiled.
    `whole_bodies` gives that up, and takes fewer compilations.
    """
    marks, macros = _device_marks(sources, options), _macros(sources.texts)
    files = [_File(name, text, faults.get(name, {}), marks) for name, text in sources.files.items()]
    for file in files:
        file.cut_declarations(macros)
    gone = _with_macros_for(
        {name for file in files for each in file.set_aside for name in each.names}, macros
    )
    for file in files:
        file.cut_statements(gone, whole_bodies)
    texts = {file.name: "".join(file.characters) for file in files}
    set_aside = [
        each for file in reversed(files) for each in sorted(file.set_aside, key=lambda each: each.line)
    ]
    return replace(sources, text=texts.pop(sources.name), headers=texts), set_aside


def first_causes(sources: Sources, log: str, gone: Sequence[SetAside]) -> str:
    """Why those things went that the device's code turned out to need."""
    missed, macros = set(_QUOTED_NAME.findall(log)), _macros(sources.texts)
    for error in _ERROR.finditer(log):  # A name that became a namespace is not quoted, but its line is.
        missed.update(re.findall(r"\w+", "".join(error[0].splitlines()[1:2])))
    missed.update(word for name in missed & macros.keys() for word in re.findall(r"\w+", macros[name]))
    return "".join(dict.fromkeys(f"{each.cause}\n" for each in gone if {each.owner, *each.names} & missed))


class _File:
    """One file while it is being cut."""

    def __init__(self, name: str, text: str, faults: Mapping[int, str], marks: set[str]) -> None:
        self.name = name
        self.characters = list(text)
        self.set_aside: list[SetAside] = []
        self._faults = faults
        self._marks = marks
        self._lines = _Lines(text)
        self._declarations = list(declarations(code_tokens(text)))
        self._functions: list[CxxDeclaration] = []  # the host's that stay, whose bodies may still need cuts

    def cut_declarations(self, macros: Mapping[str, str]) -> None:
        for declaration in self._declarations:
            if declaration.is_function:
                self._cut_function(declaration)
                continue
            members = declarations(declaration.body) if declaration.is_class else ()
            # A class keeps its data, which make its layout, or else it goes as a whole.
            methods = [member for member in members if member.is_function or _is_prototype(member)]
            in_methods = {token.start() for method in methods for token in method.tokens}
            cause = self._cause(token for token in declaration.tokens if token.start() not in in_methods)
            if cause is None:
                for method in methods:
                    self._cut_function(method)
                continue
            # What a macro declares has no name that a trap could take, and may hide an outer declaration.
            may_hide = declaration.namespace and declaration.tokens[0][0] in macros
            if self._is_the_hosts(words_of(declaration.tokens)) and not may_hide:
                self._cut_declaration(declaration, cause)

    def _cut_function(self, function: CxxDeclaration) -> None:
        heading = function.heading.split() or words_of(function.tokens)
        if not self._is_the_hosts(heading) or {"constexpr", "consteval"} & set(heading):
            return
        in_body = {token.start() for token in function.body}
        in_heading = self._cause(token for token in function.tokens if token.start() not in in_body)
        # An error tells only its line, so a body on the heading's line is blamed first.
        may_be_body = self._cause(function.body) == in_heading and _TRAP not in str(words_of(function.body))
        has_deduced_type = "auto" in heading[: heading.index("(")] and "-" not in heading
        if (in_heading and not (may_be_body and ": error" in in_heading)) or has_deduced_type:
            if (cause := self._cause(function.tokens)) and {"virtual", "override"}.isdisjoint(heading):
                names = declared_names(function.tokens)[:1]
                self._replace(function.tokens, "", names, _name_of(function), cause)
        elif function.body:
            self._functions.append(function)

    def _cut_declaration(self, declaration: CxxDeclaration, cause: str) -> None:
        names = declared_names(declaration.tokens)
        traps = "" if _is_prototype(declaration) else "".join(f"namespace {name} {{}} " for name in names)
        self._replace(declaration.tokens, traps, names, ", ".join(names) or _name_of(declaration), cause)
        for earlier in self._declarations if declaration.is_class else ():
            words = words_of(earlier.tokens)
            if (
                earlier.namespace == declaration.namespace
                and not earlier.heading
                and words[-2:-1] == names[:1]
            ):
                self._blank(earlier.tokens)  # A forward declaration would clash with the trap.

    def cut_statements(self, gone: set[str], whole_bodies: bool) -> None:
        for function in self._functions:
            # A device lambda may depend on any statement before it.
            if whole_bodies or not self._is_the_hosts(words_of(function.body)):
                if cause := self._cause(function.body):
                    self._cut_from(function, function.body, cause)
            else:
                self._cut_block(function, statements(function.body), gone)

    def _cut_block(self, function: CxxDeclaration, block: Sequence[CxxStatement], gone: set[str]) -> None:
        for statement in block:
            missing = next((word for word in words_of(statement.own) if word in gone), None)
            if cause := self._cause(statement.own) or (missing and f"{missing} was set aside"):
                self._cut_from(function, statement.tokens, cause)
                gone = gone if statement.inner else gone | set(declared_names(statement.tokens))
            else:
                self._cut_block(function, statement.inner, gone)

    def _cut_from(self, function: CxxDeclaration, tokens: Sequence[Token], cause: str) -> None:
        trap = _TRAP + _name_of(function)
        statement = f'asm volatile("{trap};");'
        if "".join(words_of(tokens)) != statement.replace(" ", ""):
            self._replace(tokens, statement, [trap], _name_of(function), cause)

    def _is_the_hosts(self, words: Sequence[str]) -> bool:
        marked = any(word in self._marks or _LIBRARY_DEVICE_MARK.fullmatch(word) for word in set(words))
        return not marked and not (words[0] == "template" and _SPECIALIZATION.match(" ".join(words)))

    def _cause(self, tokens: Iterable[Token]) -> str | None:
        return next((self._faults[token.start()] for token in tokens if token.start() in self._faults), None)

    def _replace(
        self, tokens: Sequence[Token], text: str, names: Iterable[str], owner: str, cause: str
    ) -> None:
        self._blank(tokens)
        self.characters[tokens[0].start()] = text or " "
        line = self._lines.number(tokens[0].start())
        self.set_aside.append(SetAside(self.name, line, owner, frozenset(names), cause))

    def _blank(self, tokens: Sequence[Token]) -> None:
        for token in tokens:
            self.characters[token.start() : token.end()] = re.sub(r"[^\n]", " ", token[0])


def _is_prototype(declaration: CxxDeclaration) -> bool:
    """`const int n(3);` looks like one, and is a constant."""
    before, bracket, after = " ".join(words_of(declaration.tokens)).partition(" ( ")
    words = set(before.split())
    is_constant = "constexpr" in words or ("const" in words and words.isdisjoint("*&"))
    is_other = not words.isdisjoint({"=", "typedef", "using", "static_assert", "alignas", "decltype"})
    is_pointer = after.startswith("* ")
    return bool(bracket) and not (declaration.heading or is_constant or is_other or is_pointer)


def _name_of(declaration: CxxDeclaration) -> str:
    text = declaration.heading or " ".join(words_of(declaration.tokens))
    found = re.search(r"(\w+) \(", text) or re.search(r"(\w+)\W*$", text)
    return found[1] if found else "code"


class _Lines:
    """The line that the compiler would name for each offset of a text."""

    def __init__(self, text: str) -> None:
        self._ends = [line.start() for line in re.finditer("\n", text)]
        # Pre-included headers stand before the source's own first line.
        restart = re.match(r'(?:#include ".*"\n)+#line 1\n', text)
        self._skipped = restart[0].count("\n") if restart else 0

    def number(self, offset: int) -> int:
        return bisect_left(self._ends, offset) + 1 - self._skipped


def _macros(texts: Iterable[str]) -> dict[str, str]:
    """For each macro's name, the text of all its definitions."""
    macros: dict[str, str] = {}
    for text in texts:
        for definition in filter(None, (_DEFINE.match(directive[0]) for directive in directives(text))):
            macros[definition[1]] = f"{macros.get(definition[1], '')} {definition[2]}"
    return macros


def _with_macros_for(names: Iterable[str], macros: Mapping[str, str]) -> set[str]:
    """These names, and every macro that expands to something with one of them."""
    found, words = set(names), {name: set(re.findall(r"\w+", body)) for name, body in macros.items()}
    while more := {name for name in macros if not words[name].isdisjoint(found)} - found:
        found |= more
    return found


def _device_marks(sources: Sources, options: Sequence[str]) -> set[str]:
    given = (f"#define {option[2:]}" for option in options if option.startswith("-D"))
    return _with_macros_for(_DEVICE_MARKS, _macros([*sources.texts, *given]))
