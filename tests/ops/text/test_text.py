import numpy as np
import pytest

import onnx2torch_bridge as bridge
from tests.helpers import assert_matches_onnxruntime, assert_same, ints, node_model, run_bridge


def strings(*texts):
    return np.array(texts, object)


def check(op_type, *inputs, outputs=1, domain="", **attributes):
    model = node_model(op_type, inputs, attributes, outputs=outputs, domain=domain)
    assert_matches_onnxruntime(*model)


def test_concat_broadcasts():
    check("StringConcat", strings(["a"], ["é"]), strings("x", "", "z"))
    check("StringConcat", np.array("a", object), np.array("b", object))


@pytest.mark.parametrize("delimiter", [None, "", ",", ", "])
@pytest.mark.parametrize("maxsplit", [None, 0, 1])
def test_split(delimiter, maxsplit):
    x = strings([" a,  b, c ", ""], [",,", "é"])
    check("StringSplit", x, outputs=2, delimiter=delimiter, maxsplit=maxsplit)


@pytest.mark.parametrize("locale", ["C", "C.UTF-8"])
@pytest.mark.parametrize("action", ["NONE", "LOWER", "UPPER"])
@pytest.mark.parametrize("sensitive", [0, 1])
def test_normalizer(locale, action, sensitive):
    attributes = {"locale": locale, "case_change_action": action, "is_case_sensitive": sensitive}
    for x in (strings("The", "the", "Straße", "ΟΔΟΣ", "É", "é"), strings(["the"])):
        check("StringNormalizer", x, stopwords=["the", "é"], **attributes)


TEXTS = strings(
    *("", "a", "A", "ab", "aab", "a\n", "a\nb", "a b", "\v", " ", "é", "É", "1", "a{,2}", "a.b"),
    *("\N{ARABIC-INDIC DIGIT ONE}", "\N{KELVIN SIGN}", "İ", "]", "-", "aaa", "_", "aB", "\\"),
)


@pytest.mark.parametrize(
    "pattern",
    [
        *(r"\w+", r"\d", r"\s", r"\W", r"[^\W\d]+", r"a$\n?", r"(?m)a$\n^b", r"\Aa\z", r"\B"),
        *(r".*\b.*", r"(?s)a.*", "a.*", "a{,2}", "a{2,}b?", "a{1,2}?b", "(a|ab)(b|)", "(a*)*", ""),
        *("(?i)[a-z]+", "(?i)é", "(?i)[^k]", r"(?i)\W", "a(?i)b", "(?i:a)b", "(?i)a(?-i)b", "[]-]"),
        *("[[:alpha:][:space:]]+", "[[:^digit:]]", r"\pL+", r"\p{Lu}", r"\P{Nd}", r"[\p{^L}a]"),
        *(r"\Qa.b\E", r"\x{e9}|\x41|\141", r"(?P<n>a)+", r"[\\\]]|\_", r"\p{Any}", "(?U)a+"),
    ],
)
def test_regex(pattern):
    check("RegexFullMatch", TEXTS, pattern=pattern)


@pytest.mark.parametrize(
    "pattern",
    ["(?=a)a", r"(a)\1", "a**", "a*+", "(a", "a)", "[a", "[b-a]", "a{1001}", r"\p{Greek}", r"a\Z"],
)
def test_regex_refusals(pattern):
    with pytest.raises(bridge.BridgeError, match="the pattern"):
        bridge.convert(node_model("RegexFullMatch", [TEXTS], {"pattern": pattern})[0])


def test_regex_does_not_backtrack():
    case = node_model("RegexFullMatch", [strings("a" * 500)], {"pattern": "(a+)+b"})
    assert_same(run_bridge(*case), [np.array([False])])


@pytest.mark.parametrize(
    "rule",
    [
        *({"tokenexp": each} for each in ("a|ab|abc", "a.*?b", "^a", r"\b\w+", "b*", "z")),
        *({"separators": each} for each in ([" ", "b"], ["^a"], ["x*"], [r"\s|\sa"])),
        {"tokenexp": ".", "mincharnum": 1},
        {"separators": [""], "mincharnum": 1},
    ],
    ids=str,
)
@pytest.mark.parametrize(("mark", "mincharnum"), [(0, 1), (1, 2)])
def test_tokenizer(rule, mark, mincharnum):
    attributes = {"mark": mark, "mincharnum": mincharnum, "pad_value": "#", **rule}
    for x in (strings("aabc ab", "", " é\nb"), strings(["ab  abb"], ["c"]), strings()):
        check("Tokenizer", x, domain="com.microsoft", **attributes)


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
@pytest.mark.parametrize(("least", "most", "skip"), [(1, 1, 2), (1, 3, 0), (2, 3, 2), (3, 3, 40)])
@pytest.mark.parametrize("dtype", [np.int32, np.int64, object])
def test_tfidf(mode, least, most, skip, dtype):
    pool = [2, 0, 5, *(0, 1, 1, 1, 2, 0), *(0, 1, 2, 1, 1, 1)]
    x = np.random.default_rng(0).integers(0, 4, (3, 30))
    is_text = dtype is object
    attributes = {
        "mode": mode,
        "min_gram_length": least,
        "max_gram_length": most,
        "max_skip_count": skip,
        "ngram_counts": [0, 3, 9],
        "ngram_indexes": [3, 1, 0, 9, 2, 4, 7, 6],
        "weights": [0.5, 2, -3, 4, 5, -6, 7, 8],
        **({"pool_strings": list(map(str, pool))} if is_text else {"pool_int64s": pool}),
    }
    x = (x.astype(str) if is_text else x).astype(dtype)
    for part in (x, x[0, :2], x[:, :0]):
        check("TfIdfVectorizer", part, **attributes)


def test_tfidf_refuses_a_ragged_pool():
    attributes = {"mode": "TF", "min_gram_length": 2, "max_gram_length": 2, "max_skip_count": 0}
    attributes.update(ngram_counts=[0, 0], ngram_indexes=[0], pool_int64s=[1, 2, 3])
    with pytest.raises(bridge.BridgeError, match="whole n-grams"):
        bridge.convert(node_model("TfIdfVectorizer", [ints(1)], attributes)[0])
