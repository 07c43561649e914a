"""A decoder's tokenizer files, read as transformers reads them, and prompts of token ids."""

import hashlib
import json

import numpy as np
import pytest

from tests.support import decoders, needs, tokenizers
from tests.support.checkpoints import change, put
from tests.support.tokenizers import byte_level, sentencepiece

CHAT = [{"role": "user", "content": "hi a"}]
TEMPLATE = "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}a{{ image_token }}"
TEXTS = ["hi a", " hi", "  a\n", "a</s>hi <s> a", "e\u0301 12  34 IT'S", "a <new> hi<more>", "你好"]
NEW = {"content": "<new>", "lstrip": True, "rstrip": False, "normalized": False, "special": True}


def assert_same_as_transformers(transformers, folder):
    ours, theirs = tokenizers.load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    for text in TEXTS:
        token_ids = theirs(text).input_ids
        assert ours.encode("prompt", text).tolist() == token_ids, text
        assert ours.decode(token_ids) == theirs.decode(token_ids, skip_special_tokens=True), text
        assert ours.detokenizer([]).extend([*token_ids, 1]) in ours.decode(token_ids)
    chat = theirs.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    assert ours.encode("prompt", CHAT).tolist() == chat
    assert ours.eos_token_ids == {theirs.eos_token_id} - {None}


@pytest.mark.parametrize(
    ("build", "model_type", "tokenizer_class", "config"),
    [
        (sentencepiece, "llama", "LlamaTokenizer", {}),
        (sentencepiece, "llama", "LlamaTokenizerFast", {"legacy": True, "add_eos_token": True}),
        (sentencepiece, "llama", "LlamaTokenizer", {"add_prefix_space": False, "bos_token": None}),
        (sentencepiece, "mistral", "LlamaTokenizer", {"add_bos_token": True, "bos_token": "<s>"}),
        (byte_level, "llama", "LlamaTokenizerFast", {"bos_token": "<s>", "eos_token": "</s>"}),
        (byte_level, "qwen3", "Qwen2Tokenizer", {"eos_token": "</s>", "add_prefix_space": False}),
        (byte_level, "qwen3_5", "Qwen2Tokenizer", {"eos_token": "</s>"}),
        (sentencepiece, "mistral3", "LlamaTokenizerFast", {"bos_token": "<s>"}),
        (byte_level, "qwen2", "Qwen2Tokenizer", {"eos_token": "</s>", "add_prefix_space": True}),
        (
            byte_level,
            "llama",
            "GPT2Tokenizer",
            {"add_prefix_space": True, "bos_token": "<s>", "eos_token": "</s>"},
        ),
        (byte_level, "llama", "TokenizersBackend", {"split_special_tokens": True}),
        (byte_level, "llama", "TokenizersBackend", {"image_token": "<new>", "eos_token": "<more>"}),
        (
            byte_level,
            "llama",
            "TokenizersBackend",
            {"extra_special_tokens": {"image_token": "<s>"}},
        ),
        (byte_level, "llama", "TokenizersBackend", {"additional_special_tokens": ["<more>"]}),
        (byte_level, "llama", "TokenizersBackend", {"added_tokens_decoder": {"900": NEW}}),
        (
            byte_level,
            "llama",
            "TokenizersBackend",
            {"added_tokens_decoder": {"1": NEW | {"content": "<s>"}}},
        ),
    ],
)
def test_a_config_gives_the_ids_of_transformers(
    recent_transformers, tmp_path, build, model_type, tokenizer_class, config
):
    tokenizers.save(
        tmp_path, build(), tokenizer_class=tokenizer_class, chat_template=TEMPLATE, **config
    )
    put(tmp_path / "config.json", {"model_type": model_type})
    assert_same_as_transformers(recent_transformers, tmp_path)


@pytest.mark.parametrize("config", [{}, {"bos_token": "<unk>"}, {"added_tokens_decoder": {}}])
def test_the_older_files_count_unless_the_config_lists_added_tokens(transformers, tmp_path, config):
    backend = byte_level()
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE, **config}
    tokenizers.save(tmp_path, backend, **config)
    put(tmp_path / "config.json", {"model_type": "llama"})
    put(
        tmp_path / "special_tokens_map.json", {"bos_token": "<s>", "eos_token": {"content": "</s>"}}
    )
    put(tmp_path / "added_tokens.json", {"<more>": backend.get_vocab_size()})
    assert_same_as_transformers(transformers, tmp_path)
    starts_with_bos = tokenizers.load(tmp_path).encode("prompt", CHAT)[0] == 1
    assert starts_with_bos == ("added_tokens_decoder" not in config)


def fingerprint(folder, **options):
    return tokenizers.load_with_fingerprint(folder, **options)[1]


def test_the_fingerprint_hashes_what_the_first_release_hashed(tmp_path):
    decoders.write_tokenizer(tmp_path)
    parts = json.loads((tmp_path / "tokenizer.json").read_bytes())
    chat = [decoders.TEMPLATE, {"bos_token": "<s>", "eos_token": "</s>"}]
    digests = [
        [name, hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()]
        for name, content in (("chat", chat), (f"vocabulary [{decoders.END}]", parts))
    ]
    released = hashlib.sha256(json.dumps(digests).encode()).hexdigest()[:32]
    assert fingerprint(tmp_path) == fingerprint(tmp_path, context_length=9) == released

    # None of this changes a token.
    put(tmp_path / "special_tokens_map.json", {"bos_token": "<s>", "pad_token": "</s>"})
    put(tmp_path / "chat_template.json", {"chat_template": "for a processor"})
    change(tmp_path / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer", add_bos_token=False)
    assert fingerprint(tmp_path) == released


@pytest.mark.parametrize(
    ("file", "values"),
    [
        ("special_tokens_map.json", {"bos_token": "<turn>"}),
        ("special_tokens_map.json", {"eos_token": "<turn>"}),
        ("added_tokens.json", {"<new>": 259}),
        ("tokenizer_config.json", {"split_special_tokens": True}),
        ("tokenizer_config.json", {"tokenizer_class": "Qwen2Tokenizer"}),
        (
            "tokenizer_config.json",
            {"chat_template": {"default": decoders.TEMPLATE, "tool_use": "a"}},
        ),
    ],
)
def test_what_changes_a_prompt_changes_the_fingerprint(tmp_path, file, values):
    decoders.write_tokenizer(tmp_path)
    before = fingerprint(tmp_path)
    change(tmp_path / file, **values)
    assert fingerprint(tmp_path) != before


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("special_tokens_map.json", [], "special_tokens_map.json of .* should hold a JSON object"),
        ("added_tokens.json", {"a": "b"}, "gives an added token the id 'b'"),
        ("tokenizer_config.json", {"sanitize_control_tokens": True}, "sanitize_control_tokens"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, file, content, message):
    decoders.write_tokenizer(tmp_path)
    put(tmp_path / file, content)
    with pytest.raises(ValueError, match=message):
        tokenizers.load(tmp_path)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    needs.module("tokenizers")
    decoders.write_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    return tokenizers.load(folder, 260, 9)


@pytest.mark.parametrize(
    "prompt",
    [[1, 259], (1, 259), [np.int64(1), 259], *(np.array([1, 259], t) for t in ("i4", "u8", ">i2"))],
)
def test_token_ids_become_a_new_int32_array(tokenizer, prompt):
    token_ids = tokenizer.encode("prompt", prompt)
    assert (token_ids.dtype, token_ids.tolist()) == (np.int32, [1, 259])
    assert not np.shares_memory(token_ids, prompt)


@pytest.mark.parametrize(
    ("prompt", "error", "message"),
    [
        ([1, True], TypeError, r"prompt\[1\] must be a token id, not bool"),
        ([1, 2**70], ValueError, f"token id {2**70} at 1"),
        (np.array([1, 2**32 + 1]), ValueError, "token id 4294967297 at 1"),
        ([1, 2**32 + 1], ValueError, "token id 4294967297 at 1"),
        ([1, -1], ValueError, "token id -1 at 1"),
        (np.int8([1, -1]), ValueError, "token id -1 at 1"),
        (np.array([1, 1 - 2**32]), ValueError, "token id -4294967295 at 1"),
        (np.int32([]), ValueError, "is empty"),
        (np.ones(2), TypeError, "must be a token id, not float64"),
        (np.ones((2, 2), int), TypeError, "must be a flat list"),
        ([1] * 9, ValueError, "9 tokens, too many for the model's context of 9"),
        ("", ValueError, "is empty"),
    ],
)
def test_bad_token_ids_are_refused(tokenizer, prompt, error, message):
    with pytest.raises(error, match=message):
        tokenizer.encode("prompt", prompt)


def test_tokenize_can_count_a_prompt_that_does_not_fit(tokenizer):
    assert len(tokenizer.tokenize("prompt", "a" * 999)) == 1000
    assert tokenizer.decode([]) == ""
