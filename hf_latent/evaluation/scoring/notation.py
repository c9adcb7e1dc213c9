"""An answer without what only sets its type: wrappers, spacing, full-width forms, and the case of plain words."""

import re
import unicodedata

# Not NFKC, which would turn x² into x2.
SIGNS = {chr(code): chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}
SIGNS |= {"，": ", ", "、": ", ", "。": ".", "−": "-", "–": "-", "’": "'", "µ": "μ", "÷": "/", "×": "\\times "}
SIGNS |= {"·": "\\cdot ", "π": "\\pi ", "∞": "\\infty ", "≤": "\\le ", "≥": "\\ge ", "≠": "\\neq "}
SIGNS |= {"±": "\\pm ", "∪": "\\cup ", "∩": "\\cap ", "《": "", "》": ""}
SIGNS |= {letter: f"\\{unicodedata.name(letter).split()[-1].lower()} " for letter in "αβγδθσφω"}
SIGNS |= {sign: " " + unicodedata.normalize("NFKC", sign).replace("⁄", "/") for sign in "½⅓⅔¼¾⅛"}
HAN = "\u4e00-\u9fff"
SAME_IN_TEXT = (
    (r"^```\w* (.*) ```$", r"\1"),
    (r"^\*(\*\*.*\*\*)\*$|^__(\d.*)__$", r"\1\2"),
    (rf"(?<=[{HAN}]) | (?=[{HAN}°])", ""),
    (r"<=", r"\\le "),
    (r">=", r"\\ge "),
    (r"(?<![\w\\])inf(?:inity)?(?=[,)]|$)", r"\\infty "),
    (r"^\+(?=[\d.]{1,7}$)", ""),
)
PLAIN_SIGNS, RAISED = str.maketrans(SIGNS), str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺", "0123456789-+")
# Not the power in 2**3, nor the keywords in f(**a).
BOLD = re.compile(r"(?<![\w)*])\*\*(?=\S)([^*]{1,200}(?:\*[^*]{1,200}){0,9})\*\*(?![\w(])", re.ASCII)
WRAPPERS = (("$$", "$$"), ("$", "$"), ("\\(", "\\)"), ("\\[", "\\]"), ("\\boxed{", "}"), ("`", "`"))
LATEX_TEXT = re.compile(r"\\(?:text|textbf|mathrm|mathbf|mbox)\{([^{}]*)\}")
SAME_IN_LATEX = (
    (r",\\!\s?|\{,\}", ","),
    (r"(?<=\d)\\[,;](?=\d)(?!\d{3}\b)", " "),
    (r"\\[!,;]|\\(?:left|right)(?![a-z])", ""),
    (r"\^\{?\\circ\}?", "°"),
    (r"\\([$%])", r"\1"),
    (r"\\[dt]frac", r"\\frac"),
    (r"\\([lg]e)q\b", r"\\\1"),
    (r"([_^])\{(\w)\}(?!\d)", r"\1\2"),
)
# What a formula or a piece of code has, and a sentence has not.
NOT_PROSE = re.compile(r"[\\^_=+*/<>{}\[\]`#|@]|\w\(|[^\W\d][.:][^\W\d]|;$|^(?:return|import|raise) \w+$")
LITERAL = re.compile(r"""(?<!\w)[bfr]?(?:"[^"\n]{0,999}"|'[^'\n]{0,999}')(?!\w)""")
WORD = re.compile(r"(?P<number>\d ?°?)?(?P<word>\w+(?:'[a-z]+)?)")
PREFIXED_UNIT = re.compile("[mp](?:bar|mol|bps|bit|byte|rad|cal|ohm)s?")
# Two letters are more often a symbol, as Mg is beside mg, and a short word after a number is more often a unit.
SHORT_WORDS = {"am", "an", "and", "as", "at", "by", "do", "go", "he", "hi", "if", "in", "is", "it", "may", "me", "my"}
SHORT_WORDS |= {"no", "of", "ok", "on", "or", "pm", "so", "to", "up", "us", "we"}


def bare(text: str) -> str:
    """On one line, without a closing full stop, Markdown's bold, and the LaTeX that only sets the type."""
    text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺]+", lambda found: f"^{{{found[0].translate(RAISED)}}}", text.translate(PLAIN_SIGNS))
    for pattern, replacement in SAME_IN_TEXT:
        text = re.sub(pattern, replacement, " ".join(text.split()))
    text = BOLD.sub(r"\1", text).removesuffix(".")
    for opening, closing in WRAPPERS:
        inner = text.removeprefix(opening).removesuffix(closing)
        if len(inner) == len(text) - len(opening + closing) > 0 and opening not in inner:
            text = inner.strip()
    for pattern, replacement in SAME_IN_LATEX if "\\" in text or "{" in text else ():
        text = re.sub(pattern, replacement, text)
    return text.strip()


def without_text_marks(text: str) -> str:
    return " ".join(LATEX_TEXT.sub(r"\1", text).split())


def compact(text: str) -> str:
    """A `bare` text without `\\text`, the case of plain words, and the spaces around operators and commas."""
    text = without_text_marks(text)
    text = text if NOT_PROSE.search(text) else WORD.sub(_folded, text)
    # "1, 000" is a list, and "1,000" a number.
    text = re.sub(r", " if text.startswith(("(", "[")) else r"(?<!\d), |, (?!\d{3}\b)", ",", text)
    text = re.sub(r" ?([-+*/^=<>]) ?", r"\1", text)
    if re.search(r"[-+*/^=_\\]", text) and not re.search(r"(?<![\\a-z])[a-z]{3}", text, re.IGNORECASE):
        # In a formula, only a space between two numbers says anything.
        text = re.sub(r"([_^])\{(\w)\}(?!\d)", r"\1\2", re.sub(r"(?<![\d,]) | (?!\d)", "", text))
    return text


def _folded(found: re.Match[str]) -> str:
    word, lower = found["word"], found["word"].casefold()
    if lower in SHORT_WORDS:
        is_plain = True
    elif len(word) == 1:
        is_plain = (
            word in "AI" and not found["number"] and bool(re.match(r" [^\W\d]{2}", found.string[found.end() :][:3]))
        )
    else:
        is_word = (
            word.replace("'", "").isalpha()
            and (len(word) > 2 or not word.isascii())
            and (word[1:].islower() or word.isupper())
        )
        is_plain = is_word and not (found["number"] and (len(word) <= 3 or PREFIXED_UNIT.fullmatch(lower)))
    return (found["number"] or "") + (lower if is_plain else word)


def fixed_parts(text: str) -> tuple[list[str], list[int]]:
    """What counts as typed in code: its quoted strings, and its later lines with their indentation."""
    lines = [line for line in text.expandtabs(4).strip().splitlines() if line.strip() and not line.startswith("```")]
    indents = [len(line) - len(line.lstrip()) for line in lines[1:]]
    is_code = any(indents) or (re.search("[=#(]", text) and not re.search(r"[$\\]", text))
    return LITERAL.findall(text), indents if is_code else []
