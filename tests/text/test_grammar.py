"""Constrained output: whatever path a text takes through the masks, it is valid when it ends."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import checkpoints, decoders, needs, tokenizers
from tests.support.grammars import allowed_ids, walk
from xpu.models import Generator
from xpu.text import grammar as grammar_module
from xpu.text.grammar import GrammarSpec, grammar_spec, lark_spec

START, END, OTHER_END = 1, 2, 0
VOCAB_SIZE = 352  # Both tokenizers have fewer tokens.
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 2, "maxLength": 9},
        "age": {"type": "integer", "minimum": 0, "exclusiveMaximum": 120},
        "pets": {"type": "array", "items": {"enum": ["a cat", "é", None]}, "maxItems": 2},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
SCHEMAS = [
    PERSON,
    {},
    {"type": "string", "pattern": r"^ \d{2}\w$"},
    {"type": "number", "minimum": -1.5, "maximum": 2},
    {"type": "integer", "minimum": 2**53 - 9, "maximum": 2**63 - 1},
    {"anyOf": [{"type": "null"}, {"type": "array", "items": {"$ref": "#"}, "maxItems": 1}]},
    {"$defs": {"id": {"type": "string", "format": "uuid"}}, "$ref": "#/$defs/id", "minLength": 1},
    {"type": "array", "prefixItems": [{"const": 1}], "items": {"$ref": "#/prefixItems/0", "x": 1}},
    {"type": "object", "properties": {"$ref": {"const": {"$ref": "x"}}}, "required": ["$ref"]},
]


@pytest.fixture(autouse=True)
def llguidance():
    needs.module("llguidance")


def load(folder, backend):
    tokenizers.save(folder, backend, eos_token="</s>")
    checkpoints.put(folder / "generation_config.json", {"eos_token_id": [OTHER_END]})
    return tokenizers.load(folder, VOCAB_SIZE)


def metaspace():
    backend = tokenizers.sentencepiece()
    steps = needs.module("tokenizers").decoders
    backend.decoder = steps.Sequence([steps.Metaspace(), steps.ByteFallback()])
    return backend


@pytest.fixture(scope="module", params=[tokenizers.byte_level, tokenizers.sentencepiece, metaspace])
def tokenizer(request, tmp_path_factory):
    return load(tmp_path_factory.mktemp("tokenizer"), request.param())


@pytest.fixture(scope="module")
def byte_level(tmp_path_factory):
    return load(tmp_path_factory.mktemp("tokenizer"), tokenizers.byte_level())


def texts(tokenizer, spec, prompt=None, count=12):
    prompt = tokenizer.encode("prompt", "hi") if prompt is None else prompt
    for seed in range(count):
        detokenizer = tokenizer.detokenizer(prompt)
        yield detokenizer.extend(walk(tokenizer, spec, seed, prompt)) + detokenizer.finish()


def validate(text, schema):
    needs.module("jsonschema").Draft202012Validator(schema).validate(json.loads(text))


@pytest.mark.parametrize("schema", SCHEMAS)
def test_every_walk_through_a_schema_is_valid(tokenizer, schema):
    for text in texts(tokenizer, grammar_spec(json_schema=schema)):
        validate(text, schema)


@pytest.mark.parametrize(
    "regex", [r" a{1,3} hi", r"\d\w/[ é你]{3}", "", "(hi)?", r"[^a]{5}", "^a\n\\\\$", "%json"]
)
def test_every_walk_through_a_regex_matches(tokenizer, regex):
    for text in texts(tokenizer, grammar_spec(regex=regex)):
        assert re.fullmatch(regex, text, re.ASCII)


def test_walks_reach_each_choice_and_nothing_else(tokenizer):
    choices = ["", " hi", "hi", 'hi "😀"\x7f\n', "%lark"]
    assert set(texts(tokenizer, grammar_spec(choices=choices), count=40)) == set(choices)


def test_a_prompt_without_text_cannot_drop_the_first_space(tokenizer):
    for text in texts(tokenizer, grammar_spec(regex="[ a]{3}"), [START], count=20):
        assert re.fullmatch("[ a]{3}", text)


def test_half_a_character_in_the_prompt_cannot_spoil_the_output(tokenizer):
    prompt = tokenizer.encode("prompt", "hi 😀")[:-1]
    assert set(texts(tokenizer, grammar_spec(regex="[ab]"), prompt)) <= {"a", "b"}


def test_a_first_space_that_would_be_dropped_is_an_error(tmp_path):
    grammar = load(tmp_path, tokenizers.sentencepiece()).compile_grammar(grammar_spec(regex=" a"))
    with pytest.raises(ValueError, match="end the prompt with some text"):
        grammar.start([START]).mask()


def test_advance_takes_exactly_what_the_mask_allows(tokenizer):
    spec = grammar_spec(regex='(?s)hi.?"?')
    token_ids = [*walk(tokenizer, spec, 3, [START]), END]
    grammar = tokenizer.compile_grammar(spec)
    for length in range(len(token_ids) + 1):
        taken = []
        for token_id in range(-1, VOCAB_SIZE + 1):
            constraint = grammar.start([START])
            for earlier in token_ids[:length]:
                constraint.advance(earlier)
            try:
                constraint.advance(token_id)
                taken.append(token_id)
            except ValueError:
                unchanged = constraint
        assert taken == allowed_ids(unchanged).tolist()
    assert taken == [OTHER_END, END]


def test_only_a_complete_text_allows_the_end_and_no_text_another_special_token(byte_level):
    constraint = byte_level.compile_grammar(grammar_spec(regex="(?s).+")).start()
    assert len(constraint.mask()) == VOCAB_SIZE // 8
    assert allowed_ids(constraint)[0] == 3
    constraint.advance(*byte_level.encode("text", "a"))
    assert allowed_ids(constraint)[:3].tolist() == [OTHER_END, END, 3]
    assert all(byte_level.decode([token_id]) for token_id in allowed_ids(constraint)[2:])


def test_any_spelling_of_a_text_that_must_come_is_allowed(byte_level):
    constraint = byte_level.compile_grammar(grammar_spec(choices=[" hi"])).start()
    spellings = {byte_level.decode([token_id]) for token_id in allowed_ids(constraint)}
    assert spellings >= {" ", " hi"}


def test_whitespace_cannot_run_on(byte_level):
    constraint = byte_level.compile_grammar(grammar_spec(json_schema=PERSON)).start()
    for character in "{\n" + " " * 32:
        constraint.advance(*byte_level.encode("text", character))
    assert [byte_level.decode([token_id]) for token_id in allowed_ids(constraint)] == ['"']


def test_keys_come_in_the_schemas_order(byte_level):
    for keys in (["a", "b"], ["b", "a"]):
        properties = {key: {"const": 1} for key in keys}
        schema = PERSON | {"properties": properties, "required": ["a", "b"]}
        (text,) = texts(byte_level, grammar_spec(json_schema=json.dumps(schema)), count=1)
        assert list(json.loads(text)) == keys


def chain(length, link):
    """Definitions of which each refers to the next."""
    definitions = {str(i): link({"$ref": f"#/$defs/{i + 1}"}) for i in range(length)}
    return {"$defs": definitions | {str(length): {}}, "$ref": "#/$defs/0"}


def doubling(reference):
    return {"properties": dict.fromkeys("xy", reference | {"type": "object"})}


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"not": {}}, "not"),
        ({"items": {"uniqueItems": True}}, "uniqueItems"),
        ({"$schema": "http://json-schema.org/draft-04/schema#", "contains": {}}, "contains"),
        ({"oneOf": [{"minimum": 1}, {"maximum": 3}]}, "oneOf"),
        ({"format": "colour"}, "colour"),
        ({"pattern": "(?=a)"}, "look-ahead"),
        ({"$ref": "other.json"}, r"\$ref"),
        ({"$ref": "#/none"}, "/none"),
        ({"$ref": "#"}, "some text matches"),
        ({"items": {"$id": "a", "$ref": "#"}}, r"\$id"),
        ({"x-guidance": {"lenient": True}, "not": {}}, "x-guidance"),
        ({"prefixItems": [{"const": 1}], "additionalItems": False}, "prefixItems"),
        ({"minProperties": 2}, "minProperties"),
        ({"enum": [[2**53 + 1]]}, "enum"),
        ({"minimum": 2**53 + 1}, "minimum"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "minimum"),
        ({"properties": {str(i): {} for i in range(1001)}}, "properties"),
        (chain(300, lambda reference: {"items": reference}), r"\$ref"),
        (chain(40, doubling), r"\$ref"),
        (chain(40, lambda reference: doubling({"anyOf": [reference, {"type": "null"}]})), r"\$ref"),
        ({"allOf": [{"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}] * 40}, "allOf"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_by_name(byte_level, schema, named):
    with pytest.raises(ValueError, match=f"^json_schema cannot be enforced: .*{named}"):
        byte_level.compile_grammar(grammar_spec(json_schema=schema))
    with pytest.raises(ValueError, match=f"cannot be enforced: .*{named}"):
        byte_level.compile_grammar(lark_spec(f"start: %json {json.dumps(schema)}"))


def test_shared_definitions_are_not_taken_for_copies(byte_level):
    schema = chain(40, lambda reference: {"properties": dict.fromkeys("xy", reference)})
    assert len(allowed_ids(byte_level.compile_grammar(grammar_spec(json_schema=schema)).start()))


@pytest.mark.parametrize(
    ("regex", "named"),
    [(r"(a)\1", "backreferences"), ("a(?!b)", "look-ahead"), ("a(", "unclosed"), ("a\\", "slash")],
)
def test_a_regex_that_cannot_be_enforced_is_refused_by_name(byte_level, regex, named):
    with pytest.raises(ValueError, match=f"^regex .*{named}"):
        byte_level.compile_grammar(grammar_spec(regex=regex))


@pytest.mark.parametrize(
    "source", ['start: "a" %json {}', 'start: %lark {start: "a"}', "\n" * 999, "start: none", 7]
)
def test_a_lark_grammar_from_elsewhere_is_checked(byte_level, source):
    with pytest.raises((ValueError, TypeError), match=r"^the grammar"):
        byte_level.compile_grammar(GrammarSpec("lark", source))


def nested(depth):
    value = {}
    for _ in range(depth):
        value = {"a": value, "b": value}
    return value


@pytest.mark.parametrize(
    ("error", "name", "values"),
    [
        (TypeError, "json_schema", [[], True, dict]),
        (ValueError, "json_schema", ["{", "[]", "[" * 99999, " " * 2**18, {"const": "\ud800"}]),
        (ValueError, "json_schema", [{"const": float("nan")}, {"a": {1}}, nested(60), nested(70)]),
        (TypeError, "regex", [b"a", re.compile("a")]),
        (ValueError, "regex", ["a" * 9000, "\ud800"]),
        (TypeError, "choices", ["ab", [1], {"a"}]),
        (ValueError, "choices", [[], [""] * 2**17]),
    ],
)
def test_a_bad_option_is_refused_by_name(error, name, values):
    for value in values:
        with pytest.raises(error, match=f"^{name}"):
            grammar_spec(**{name: value})


def test_at_most_one_option_is_taken_and_it_is_copied():
    assert grammar_spec() is None
    with pytest.raises(ValueError, match="regex and choices are both set"):
        grammar_spec(regex="", choices=["a"])
    schema = {"enum": [1]}
    spec = grammar_spec(json_schema=schema)
    schema["enum"].append(2)
    assert spec == GrammarSpec("json_schema", {"enum": [1]})
    assert spec == grammar_spec(json_schema='\ufeff{"enum": [1]}\r\n')  # as Windows saves it


def test_a_tokenizer_that_cannot_be_constrained_is_refused(tmp_path):
    spec = grammar_spec(regex="a")
    wordpiece = tokenizers.words(["a"], needs.module("tokenizers").decoders.WordPiece())
    with pytest.raises(ValueError, match="byte-level or SentencePiece"):
        load(tmp_path, wordpiece).compile_grammar(spec)
    (tmp_path / "generation_config.json").unlink()
    endless = tokenizers.load(tokenizers.save(tmp_path, tokenizers.byte_level()))
    with pytest.raises(ValueError, match="needs an end token"):
        endless.compile_grammar(spec)


def test_the_latest_grammars_are_kept(byte_level):
    def compiled(number):
        return byte_level.compile_grammar(grammar_spec(regex=str(number)))

    first, second = compiled(0), compiled(1)
    for number in range(2, 20):
        compiled(number)
        assert compiled(0) is first
    assert compiled(1) is not second


def test_threads_that_share_a_grammar_walk_as_they_do_alone(tmp_path, byte_level):
    spec = grammar_spec(json_schema=PERSON)
    shared = load(tmp_path, tokenizers.byte_level())
    with ThreadPoolExecutor(4) as pool:
        walks = list(pool.map(lambda seed: walk(shared, spec, seed, [9]), range(8)))
    assert walks == [walk(byte_level, spec, seed, [9]) for seed in range(8)]


def test_other_requests_cannot_use_up_a_grammars_limits(tmp_path, byte_level, monkeypatch):
    spec = grammar_spec(regex="[ab]*a[ab]{12}c")
    expected = [walk(byte_level, spec, seed, [9], "c") for seed in range(30)]
    recompile, recompiled = grammar_module.Grammar.recompile, []
    monkeypatch.setitem(grammar_module._LIMITS, "max_lexer_states", 200)
    monkeypatch.setattr(
        grammar_module.Grammar, "recompile", lambda self: recompiled.append(1) or recompile(self)
    )
    limited = load(tmp_path, tokenizers.byte_level())
    assert [walk(limited, spec, seed, [9], "c") for seed in range(30)] == expected
    assert len(recompiled) > 1


def test_a_grammar_that_gives_up_is_an_error_and_not_an_end(tmp_path, monkeypatch):
    monkeypatch.setitem(grammar_module._LIMITS, "max_lexer_states", 100)
    limited = load(tmp_path, tokenizers.byte_level())
    spec = grammar_spec(regex="a{500}")
    limited.compile_grammar(spec)
    with pytest.raises(ValueError, match=r"^regex cannot be enforced"):
        walk(limited, spec, 0, [9])


CONSTRAINTS = [
    {"json_schema": PERSON},
    {"regex": r"\d{3}-[a-c]{2}"},
    {"choices": ["Paris", "Rome"]},
]


def check_completions(model, prompt, **options):
    person, code, city = (
        model.generate([prompt], max_tokens=150, **constraint, **options)[0]
        for constraint in CONSTRAINTS
    )
    assert {person.finish_reason, code.finish_reason, city.finish_reason} == {"stop"}
    validate(person.text, PERSON)
    assert re.fullmatch(r"\d{3}-[a-c]{2}", code.text)
    assert city.text in ("Paris", "Rome")
    return person, code, city


def test_a_real_model_keeps_to_each_constraint(cpu):
    model = checkpoints.hub_model(checkpoints.SMOLLM2)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    *_, city = check_completions(model, chat)
    assert city.text == "Paris"


def test_every_device_gives_the_same_constrained_tokens(driven, cpu, tmp_path):
    folder = decoders.write(tmp_path)
    options = {"temperature": 1.0, "seed": 5, "logit_bias": {ord("~"): 5, decoders.START: 100}}
    completions = check_completions(Generator(folder, device=driven), "hi", **options)
    assert completions == check_completions(Generator(folder, device=cpu), "hi", **options)
