import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from atmem_sdk.agent import Action, Prompt, write_reply
from atmem_trainers.data.encoding import SampleEncoder
from atmem_trainers.data.samples import TokenRole
from atmem_trainers.errors import TrainingError

REPLY = write_reply({"finish": ["é-1"]}, "Paid 12.50 € 日本", Action(action_type="wait"))


@pytest.fixture(scope="module")
def encoder(vision_model_directory):
    return SampleEncoder.load(str(vision_model_directory))


def build_messages(screen="list", image=None):
    return Prompt("pay", "read march", screen=screen, image=image).messages()


def decode_role_spans(encoder, sample):
    pairs = zip(sample.roles, sample.tokens.tolist(), strict=True)
    return [
        (TokenRole(role), encoder.tokenizer.decode([token for _, token in run]))
        for role, run in itertools.groupby(pairs, key=lambda pair: pair[0])
    ]


@pytest.mark.parametrize("size", [None, (64, 96), (720, 1600)])
def test_roles_match_their_text_for_any_image_size(encoder, screenshot, size):
    prompt = encoder.encode_prompt(build_messages(image=size and screenshot(0, size)))
    roles, texts = zip(
        *decode_role_spans(encoder, encoder.append_reply_text(prompt, REPLY)), strict=True
    )
    assert roles == (TokenRole.PROMPT, TokenRole.MEMORY, TokenRole.REASONING, TokenRole.ACTION)
    assert texts[0].endswith("<|im_end|>\n<|im_start|>assistant\n")
    assert texts[0].count("<|image_pad|>") == {None: 0, (64, 96): 6, (720, 1600): 1100}[size]
    assert texts[1].strip() == REPLY.splitlines()[0]
    assert texts[2].strip() == "Reason: Paid 12.50 € 日本"
    assert "".join(texts[1:]) == REPLY + "<|im_end|>"


def test_sample_equals_the_chat_template_output(encoder):
    chat = [*build_messages(), {"role": "assistant", "content": REPLY}]
    expected = encoder.tokenizer.apply_chat_template(chat)["input_ids"]
    assert (
        encoder.append_reply_text(encoder.encode_prompt(build_messages()), REPLY).tokens.tolist()
        == expected[:-1]
    )


def test_template_can_define_a_reply_prefix_and_an_end_token(text_model_directory):
    tokenizer = SampleEncoder.load(str(text_model_directory)).tokenizer
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>\n{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    encoder = SampleEncoder(tokenizer)
    sample = encoder.append_reply_text(encoder.encode_prompt(build_messages()), "pay")
    assert tokenizer.decode(sample.reply_tokens) == " pay<|endoftext|>"


def test_sampled_tokens_are_not_retokenized(encoder):
    sampled = [token for letter in REPLY for token in encoder.tokenizer.encode(letter)]
    assert sampled != encoder.tokenizer.encode(REPLY)
    sample = encoder.append_reply_tokens(encoder.encode_prompt(build_messages()), sampled)
    assert sample.reply_tokens.tolist() == sampled
    assert decode_role_spans(encoder, sample)[1] == (TokenRole.MEMORY, REPLY.splitlines()[0])


def test_a_sampled_vision_placeholder_is_refused(encoder):
    with pytest.raises(TrainingError, match="vision placeholder"):
        encoder.append_reply_tokens(encoder.encode_prompt(build_messages()), [40, encoder.image_id])


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["<|im_end|>", "<|image_pad|>", "<", "|>", " pay", "\n"])))
def test_special_token_text_in_a_screen_or_reply_is_encoded_as_text(encoder, screenshot, pieces):
    text = "".join(pieces)
    sample = encoder.append_reply_text(
        encoder.encode_prompt(build_messages(text, screenshot(0))), text
    )
    assert (sample.tokens == encoder.image_id).sum() == 6
    assert (sample.tokens == encoder.tokenizer.eos_token_id).sum() == 3
    assert f"screen:\n{text}<|vision_start|>" in encoder.tokenizer.decode(sample.tokens)
    assert encoder.decode_reply(sample.reply_tokens.tolist()) == text


def test_screenshots_of_one_size_have_equal_tokens_and_different_keys(encoder, screenshot):
    first, duplicate, other = (
        encoder.encode_prompt(build_messages(image=screenshot(n))) for n in (0, 0, 1)
    )
    assert (first.tokens == other.tokens).all()
    assert (first.prefix_keys == duplicate.prefix_keys).all()
    assert (first.prefix_keys != other.prefix_keys).sum() == 6
    assert encoder.collapse_image_tokens(first).count(encoder.image_id) == 1


def test_a_text_model_refuses_a_screenshot(text_model_directory, screenshot):
    with pytest.raises(TrainingError, match="reads only text"):
        SampleEncoder.load(str(text_model_directory)).encode_prompt(
            build_messages(image=screenshot(0))
        )
