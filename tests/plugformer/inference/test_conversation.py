import pytest

import plugformer
from plugformer.inference.conversation import Conversation
from support.peers import byte_tokenizer, tiny


def letters_only(logits, session):
    """So that a reply is text that encodes to the same tokens again."""
    logits[:, :68] = logits[:, 94:] = -1e9
    return logits


@pytest.mark.parametrize(
    ("overrides", "keeps"), [([], True), (["pattern=local", "pattern.window=5"], True), (["decoding=beam"], False)]
)
def test_a_kept_cache_gives_the_replies_of_reading_it_all_again(overrides, keeps, tmp_path, device):
    tiny("LlamaForCausalLM", tmp_path, vocab_size=260, max_position_embeddings=200)
    template = byte_tokenizer(tmp_path)
    model, read = plugformer.load(tmp_path, "max_new_tokens=5", *overrides).to(device), []
    model.processors = [letters_only]
    model.register_forward_pre_hook(lambda _, arguments: read.append(arguments[0].shape[1]))
    conversation, cached = Conversation(model, "be brief"), []
    for turn in ("hello", "ёж?", "a turn that outgrows the first cache", "so"):
        read.clear()
        reply = conversation.reply(turn)
        prompt = template.apply_chat_template(conversation.messages[:-1])["input_ids"]
        assert read[0] == len(prompt) - reply.cached
        assert reply.tokens == model.generate([prompt])[0].tokens
        cached.append(reply.cached > 0)
    assert cached == [False, keeps, False, keeps]
    with pytest.raises(plugformer.InputError, match="max_length=200"):
        conversation.reply("x" * 200)


def test_a_reply_that_encodes_differently_is_read_again(tmp_path):
    tiny("LlamaForCausalLM", tmp_path, vocab_size=260)
    byte_tokenizer(tmp_path)
    model = plugformer.load(tmp_path, "max_new_tokens=3", "processors.forced_tokens.first=[3]")  # left out of the text
    conversation = Conversation(model)
    conversation.reply("hello there")
    assert conversation.reply("so").cached == 0


def test_the_history_holds_a_replys_answer_without_the_reasoning_in_another_channel(tmp_path):
    tiny("LlamaForCausalLM", tmp_path, vocab_size=260)
    theirs = byte_tokenizer(tmp_path)
    theirs.chat_template = theirs.chat_template.replace(":{{ m", ":{{ 'final<mask>' if m.role == 'assistant' }}{{ m")
    theirs.chat_template = theirs.chat_template.removesuffix("<s>a:") + "{{ '<s>a:' if add_generation_prompt }}"
    theirs.save_pretrained(tmp_path)
    said = theirs.encode("thought<mask>Hm.<pad>final<mask>Red.")
    forced = f"processors.forced_tokens.first={said}".replace(" ", "")
    conversation = Conversation(plugformer.load(tmp_path, f"max_new_tokens={len(said)}", forced))
    conversation.reply("A colour?")
    assert conversation.messages[-1]["content"] == "Red."
