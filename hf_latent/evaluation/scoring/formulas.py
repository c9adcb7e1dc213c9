"""Numbers and formulas by value, at any magnitude. math-verify parses them; its own verdict rounds and ignores case."""

import re
import threading
from dataclasses import replace
from decimal import Decimal
from fractions import Fraction
from typing import Any

NUMBER = re.compile(r"-?[$€£¥]?-?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:[eE][-+]?\d{1,4})?|-?[$€£¥]?\.\d+")
POWER_OF_TEN = re.compile(
    r"(?:^|(?<=\d) ?(?:\\times|\\cdot|[x*]) ?)10(?:\^|\*\*)[{(]?([-+]?\d{1,4})[})]?(?=$| [^\W\d])"
)
FRACTION = re.compile(r"(-?)(?:(\d{1,99})/([1-9]\d{0,99})|\\frac\{(\d{1,99})\}\{([1-9]\d{0,99})\})")
FLOAT_DIGITS, SURE_DIGITS = (16, 17), 14
LONGEST_FORMULA, LONGEST_NUMBER, SECONDS = 200, 4000, 5
# A difference is zero if this many digits of its terms cancel.
CANCELLING_DIGITS = 2000
DATE = re.compile(r"\d+/\d+/\d+")
ALGEBRA = re.compile(r"[-+*/^(){}.\s\da-zA-Z\\]+")
ARITHMETIC = re.compile(r"(?:\\[a-z]++|[-+*/^(){}\[\].,$%=\s\d\\])*+")
PLAIN_MATHS = (
    (r"\*\*", "^"),
    (r"(?<![\\a-zA-Z])(sqrt|pi|sin|cos|tan|log|ln|exp)(?![a-zA-Z])", r"\\\1"),
    (r"√", r"\\sqrt"),
    (r"(\\sqrt) ?(\d+(?:\.\d+)?)|(\^)(-?\d+(?:\.\d+)?)", r"\1\3{\2\4}"),
)
Value = Decimal | Fraction


def with_exponent(text: str) -> str:
    """With 4.8\\times10^{-19} as 4.8e-19."""
    return POWER_OF_TEN.sub(lambda found: f"{'' if found.start() else 1}e{found[1]}", text)


def value_of(text: str) -> Value | None:
    if found := FRACTION.fullmatch(text):
        return Fraction(int(found[1] + (found[2] or found[4])), int(found[3] or found[5]))
    if (mixed := re.fullmatch(r"(\d{1,9}) (\d{1,3})/([1-9]\d{0,2})", text)) and int(mixed[2]) < int(mixed[3]):
        return int(mixed[1]) + Fraction(int(mixed[2]), int(mixed[3]))
    # 02134 is a code.
    is_number = len(text) < LONGEST_NUMBER and NUMBER.fullmatch(text) and not re.fullmatch(r"0+[1-9]\d\d+", text)
    return Decimal(re.sub(r"[$€£¥,]", "", text).replace("--", "")) if is_number else None


def agree(written: Value, exact: Value) -> bool:
    """Whether `written` is `exact`, or that rounded to two decimals and two digits or more; three if tiny."""
    gap = abs(Fraction(written) - Fraction(exact))
    if not gap or not isinstance(written, Decimal):
        return not gap
    _, digits, exponent = written.as_tuple()
    is_float = isinstance(exact, Decimal) and len(exact.as_tuple().digits) in FLOAT_DIGITS and abs(exact) < 10**9
    if is_float and len(digits) < SURE_DIGITS and written == Decimal(f"{exact:.{SURE_DIGITS}g}"):
        # A stored float, such as 0.30000000000000004.
        return True
    return (
        len(digits) >= 2 + (written.adjusted() < -3)
        and int(exponent) <= -2
        and 2 * gap <= Fraction(10) ** int(exponent)
    )


def same_formula(given: str, expected: str) -> bool:
    """A sum that is still to be worked out, such as 3+4, is not its result."""
    if max(len(given), len(expected)) >= LONGEST_FORMULA or DATE.fullmatch(given) or DATE.fullmatch(expected):
        return False
    texts = _as_latex(given), _as_latex(expected)
    is_arithmetic = all(re.search(r"[\d\\]", text) and ARITHMETIC.fullmatch(text) for text in texts)
    is_worked_out = any(re.search(r"[/\\]", text) for text in texts) or all("^" in text for text in texts)
    if not (all(map(_is_algebra, texts)) or (is_arithmetic and is_worked_out)):
        return False
    from math_verify.errors import TimeoutException
    from math_verify.utils import timeout

    # The time limit uses signals, which only the main thread may set.
    limit = SECONDS if threading.current_thread() is threading.main_thread() else None
    first, second = (_parse(text, limit) for text in texts)
    try:
        return timeout(limit)(_same_value)(first, second, value_of(given), value_of(expected))
    except (TimeoutException, ArithmeticError, TypeError, ValueError, RecursionError, MemoryError):
        return False


def _as_latex(text: str) -> str:
    if NUMBER.fullmatch(text):
        return re.sub(r"[eE]\+?(.*)", r"\\times10^{\1}", text)
    for pattern, replacement in PLAIN_MATHS:
        text = re.sub(pattern, replacement, text)
    count = 1
    while count:
        text, count = re.subn(r"(\\sqrt|\^) ?\(((?:[^()]|\([^()]*\))*)\)", r"\1{\2}", text)
    return text


def _is_algebra(text: str) -> bool:
    """A formula in single letters. Neither a route such as "a-b-c", nor a number with its unit, is one."""
    bare = re.sub(r"\\[a-z]+", "\\\\", text.lower())
    has_variable = re.search("[a-z]", bare) and not re.search(r"[a-z]{3}|[a-z]\d|\d [a-z]{2}", bare)
    return bool(has_variable and ALGEBRA.fullmatch(bare) and re.search(r"[+*/^\\]|\d.*-|-.*\d", bare))


def _parse(text: str, limit: int | None) -> Any:
    """A SymPy object with exact numbers, or None."""
    import sympy
    from math_verify import LatexExtractionConfig, parse

    # The parser lowers every letter, so a capital gets an index.
    text = re.sub(r"\\[A-Z][a-z]+|[A-Z]", lambda found: f"{found[0].lower()}_{{0}}", text.strip("$"))
    latex = LatexExtractionConfig()
    with_letters = replace(latex, normalization_config=replace(latex.normalization_config, units=False))
    found = parse(f"${text}$", [with_letters], fallback_mode="no_fallback", parsing_timeout=limit)
    if not (found and isinstance(found[0], sympy.Basic)):
        return None
    exact = {number: sympy.Rational(str(number)) for number in found[0].atoms(sympy.Float)}
    with sympy.evaluate(isinstance(found[0], sympy.Set)):
        return found[0].xreplace(exact | {part: part.args[0] for part in found[0].atoms(sympy.UnevaluatedExpr)})


def _same_value(first: Any, second: Any, *decimals: Value | None) -> bool:
    import sympy

    if first is None or second is None or first.has(sympy.zoo, sympy.nan):
        return False
    if first == second:
        return True
    if isinstance(first, sympy.Expr) and isinstance(second, sympy.Expr):
        for written, other in zip(decimals, (second, first), strict=False):
            if isinstance(written, Decimal) and agree(written, Decimal(str(other.evalf(2 * LONGEST_FORMULA)))):
                return True
        return _cancel(first, second)
    if type(first) is not type(second) or not len(first.args) == len(second.args) > 0:
        return False
    if isinstance(first, sympy.FiniteSet):
        sides = (first.args, second.args), (second.args, first.args)
        return all(any(_same_value(part, other) for other in others) for parts, others in sides for part in parts)
    return all(map(_same_value, first.args, second.args))


def _cancel(first: Any, second: Any) -> bool:
    """At a point of no meaning, and there with each variable's sign turned."""
    import sympy

    difference = sympy.Add(first, sympy.Mul(-1, second, evaluate=False), evaluate=False)
    symbols = sorted(difference.free_symbols, key=str)
    point = {symbol: sympy.Rational(sympy.prime(200 + 37 * index), 997) for index, symbol in enumerate(symbols)}
    for values in (point, *(point | {symbol: -point[symbol]} for symbol in symbols)):
        if not all(side.evalf(5, subs=values).is_finite for side in (first, second)):
            return False
        try:
            if not difference.evalf(5, subs=values, maxn=CANCELLING_DIGITS, strict=True).is_zero:
                return False
        except sympy.PrecisionExhausted:
            continue
    return True
