"""The same program laid out at random."""

import ast
import io
import itertools
import tokenize

_COMPOUND = {"if", "elif", "else", "for", "while", "try", "except", "finally", "with", "def", "class", "async", "@"}
_LAYOUT = {tokenize.NL, tokenize.NEWLINE, tokenize.INDENT, tokenize.DEDENT, tokenize.ENDMARKER}


def _statements(code):
    """Each logical line's depth and words. An f-string is one word on every Python."""
    lines = code.split("\n")
    depth, words, inside = 0, [], []
    for token in tokenize.generate_tokens(io.StringIO(code).readline):
        name = tokenize.tok_name[token.type]
        depth += (token.type == tokenize.INDENT) - (token.type == tokenize.DEDENT)
        if name == "FSTRING_START":
            inside.append(token.start[1])
        elif name == "FSTRING_END":
            start = inside.pop()
            words += [] if inside else [lines[token.end[0] - 1][start : token.end[1]]]
        elif token.type == tokenize.NEWLINE:
            yield depth, words
            words = []
        elif token.type not in _LAYOUT and not inside:
            words.append(token.string)


def relaid(code, generator):
    """New bytes for `code`, with the same tree, and the comments that they hold."""
    unit = generator.choice(["  ", "    ", "\t", "        "])
    comments = []

    def comment():
        comments.append(f"# é{len(comments)}; fairscale.nn.wrap('")
        return comments[-1]

    def joined(words, indent):
        text, brackets = words[0], words[0] in "([{"
        for before, word in itertools.pairwise(words):
            needs_space = (before[-1].isalnum() or before[-1] in "_\"'") and (word[0].isalnum() or word[0] in "_\"'")
            gap = " " if needs_space or before == "," or generator.random() < 0.2 else ""
            if brackets and generator.random() < 0.08:
                gap = f"{'  ' + comment() if generator.random() < 0.3 else ''}\n{indent}{' ' * generator.randrange(6)}"
            elif generator.random() < 0.01:
                gap = f" \\\n{indent}  "
            text += gap + word
            brackets += (word in ("(", "[", "{")) - (word in (")", "]", "}"))
        return text

    statements = list(_statements(ast.unparse(ast.parse(code)) + "\n"))
    text = ""
    shares_line = False
    for (depth, words), (next_depth, next_words) in itertools.pairwise([*statements, (0, ["if"])]):
        indent = unit * depth
        if not shares_line:
            extra = generator.choices(["", "\n", "  \n\n", "\x0c\n", None], [20, 3, 1, 1, 3])[0]
            text += (f"{indent}{comment()}\n" if extra is None else extra) + indent
        text += joined(words, indent)
        is_simple = words[0] not in _COMPOUND and next_words[0] not in _COMPOUND and words[-1] != ":" != next_words[-1]
        shares_line = is_simple and depth == next_depth and generator.random() < 0.1
        text += "; " if shares_line else f"  {comment()}\n" if generator.random() < 0.15 else "\n"

    ends = generator.choice([["\n"], ["\r\n"], ["\n", "\r\n"]])
    *lines, last = text.removesuffix(generator.choice(["", "\n"])).split("\n")
    data = ("".join(line + generator.choice(ends) for line in lines) + last).encode(
        generator.choice(["utf-8", "utf-8-sig"])
    )
    assert ast.dump(ast.parse(data)) == ast.dump(ast.parse(code))
    return data, comments
