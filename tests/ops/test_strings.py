import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import by_onnxruntime, check, model, node, symbolic

from onnxkiln import InferenceSession
from onnxkiln.errors import ModelError, UnsupportedError
from onnxkiln.ops import re2

TEXTS = [
    "",
    "a",
    "A",
    "ab",
    "aB",
    "a\n",
    "a\nb",
    "é",
    "É",
    "7",
    "٣",
    " ",
    "\v",
    "a{,2}",
    "a.b",
    "]",
    "-",
    "_",
]


def texts(*items):
    return np.array(items, object)


def test_string_concat_broadcasts():
    feeds = {"a": texts(["x"], ["é"]), "b": texts("", "1", "2")}
    check(model([node("StringConcat", "a b")], feeds, shapes=symbolic(feeds)), feeds)


@pytest.mark.parametrize("attributes", [{}, {"maxsplit": 0}, {"maxsplit": 1}, {"delimiter": "--"}])
def test_string_split_pads_its_rows(attributes):
    feeds = {"x": texts([" a  b c ", ""], ["--a----b", "  "])}
    check(model([node("StringSplit", "x", "y n", **attributes)], feeds, "y n"), feeds)


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"stopwords": ["the"], "case_change_action": "UPPER"}, ["", "ISßÉ"]),
        ({"stopwords": ["the", ""], "is_case_sensitive": 1}, ["The", "isßé"]),
        ({"stopwords": ["the", "", "ISßÉ"]}, [""]),
        ({"locale": "tr_TR", "case_change_action": "UPPER"}, ["THE", "", "İSßÉ"]),
    ],
)
def test_string_normalizer_drops_stopwords_and_then_changes_case(attributes, expected):
    feeds = {"x": texts(["The", "", "isßé"])}
    check(model([node("StringNormalizer", "x", **attributes)], feeds), feeds, [texts(expected)])


@pytest.mark.parametrize(
    "pattern",
    [
        r"\w+",
        r"\d",
        r"\s",
        r"[\D]",
        r"[^\W\d]",
        r"a$\n?",
        r"(?m)a$\n^b",
        "a.b",
        "(?s)a.b",
        "a(?i)b",
        "(?i)é|(?-i:a)",
        "[[:alpha:]]+",
        "[[:^digit:]]",
        r"\pL",
        r"\p{Lu}",
        r"\P{^Nd}",
        r"\p{Any}",
        "a{,2}",
        r"\Qa.\Eb?",
        "[]-]",
        r"[a\-z]",
        r"\x41|\x{e9}|\067",
        "(?P<name>a)b*?",
        r"\Aa\z",
        r"é\b",
        r"\B",
        "a{1,2}|",
    ],
)
def test_patterns_mean_what_they_do_in_re2(pattern):
    feeds = {"x": texts(*TEXTS)}
    (expected,) = by_onnxruntime(model([node("RegexFullMatch", "x", pattern=pattern)], feeds), feeds)
    assert [bool(re2.compiled(pattern).fullmatch(text)) for text in TEXTS] == expected.tolist()


@pytest.mark.parametrize("pattern", ["(a", "a)", "[a", "[z-a]", "a**", "*", r"(a)\1", "(?=a)", r"\Z", "\\"])
def test_patterns_outside_re2_are_refused(pattern):
    with pytest.raises(ModelError, match="not valid RE2"):
        re2.compiled(pattern)


def test_unicode_scripts_are_not_supported():
    with pytest.raises(UnsupportedError, match="Greek"):
        re2.compiled(r"\p{Greek}")


def test_regex_full_match_keeps_the_shape():
    feeds = {"x": texts(["ab", "b"], ["abc", ""])}
    check(model([node("RegexFullMatch", "x", pattern="a?b")], feeds), feeds)


@given(st.data())
def test_tf_idf_vectorizer_agrees_with_onnxruntime(data):
    pool = [3, -1, 0, 0, 0, 3, -1, 0, 0, 0, 0, 0, 3, -1]
    shape = data.draw(st.sampled_from([(1,), (30,), (3, 2), (3, 20)]))
    x = np.random.default_rng(shape).choice([-1, 0, 0, 3, 4], shape)
    if data.draw(st.booleans()):
        x, pools = x.astype(str).astype(object), {"pool_strings": list(map(str, pool))}
    else:
        pools = {"pool_int64s": pool}
    shortest = data.draw(st.integers(1, 3))
    vectorizer = node(
        "TfIdfVectorizer",
        "x",
        mode=data.draw(st.sampled_from(["TF", "IDF", "TFIDF"])),
        min_gram_length=shortest,
        max_gram_length=data.draw(st.integers(shortest, 3)),
        max_skip_count=data.draw(st.integers(0, 2)),
        ngram_counts=[0, 2, 8],
        ngram_indexes=data.draw(st.permutations(range(7))),
        weights=[0.5, 1, 2, 3, 4, 5, 6],
        **pools,
    )
    check(model([vectorizer], {"x": x}, shapes=symbolic({"x": x})), {"x": x})


@pytest.mark.parametrize("shape", [[5], ["n"]])
def test_tf_idf_vectorizer_skips_no_further_than_the_end(shape):
    lengths = {"min_gram_length": 2, "max_gram_length": 2, "max_skip_count": 2**40}
    pool = {"pool_int64s": [1, 2], "ngram_counts": [0, 0], "ngram_indexes": [0]}
    feeds = {"x": np.int64([1, 2, 1, 7, 2])}
    proto = model([node("TfIdfVectorizer", "x", mode="TF", **lengths, **pool)], feeds, shapes={"x": shape})
    check(proto, feeds, [np.float32([3])])


def test_string_split_takes_only_ascii_whitespace_for_a_gap():
    spaces = [c for c in map(chr, range(0x110000)) if c.isspace()]
    session = InferenceSession(
        model([node("StringSplit", "x", "y n")], {"x": texts("")}, "y n"), engine="numpy"
    )
    for c in spaces:
        parts, _ = session.run(None, {"x": texts(f"a{c}b")})
        assert parts.tolist() == [["a", "b"] if c in " \t\n\r\f\v" else [f"a{c}b"]]


@pytest.mark.parametrize(
    ("given", "locale", "expected"),
    [("IT Is", "C", "it is"), ("IT", "tr", "\u0131t"), ("\u039f\u03a3 İ", "C", "\u03bf\u03c3 i")],
)
def test_case_changes_one_character_at_a_time(given, locale, expected):
    feeds = {"x": texts(given, "STOP")}
    nodes = [node("StringNormalizer", "x", case_change_action="LOWER", locale=locale, stopwords=["stop"])]
    check(model(nodes, feeds), feeds, [texts(expected)])
