"""Long conversations and long texts render to the same tokens as ever, without the work of doing it whole."""

import random

import numpy as np
import pytest
from inspect_ai.model import ChatMessageAssistant, ChatMessageSystem, ChatMessageTool, ChatMessageUser
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from probe_monitor.engine.chat.encoding import encode
from probe_monitor.engine.chat.rendering import Renderer
from probe_monitor.engine.checkpoint import open_checkpoint
from probe_monitor.episodes.episode import ChatOptions, turns_of

from support.models import CHATML
from support.templates import NATIVE, STRICT, THINKING

EACH = "{% for m in messages %}<|im_start|>{{ m.role }}:BODY<|im_end|>{% endfor %}<|im_start|>assistant:"
APPENDING = {"chatml": CHATML, "strict": STRICT, "thinking": THINKING, "llama": NATIVE["llama"]}
REWRITING = {
    "numbers the messages": EACH.replace("BODY", "{{ loop.index }} {{ m.content }}"),
    "counts the messages": "{{ messages | length }}" + EACH.replace("BODY", "{{ m.content }}"),
    "keeps the last 40": EACH.replace("BODY", "{{ m.content if loop.revindex < 40 else '' }}"),
    "drops reasoning before the last user message": EACH.replace(
        "BODY",
        "{% set old = 'user' in messages[loop.index:] | map(attribute='role') %}"
        "{{ m.content.split('</think>')[-1] if old else m.content }}",
    ),
}
WORDS = ["pay", " the", " 317", "\n", "  ", "é", "日本語", "🙂", "'s", ", ", "aaaa", "<|im_end|>"]


def words(count, chance):
    return "".join(chance.choices(WORDS, k=count))


def conversation(turns):
    chance, messages = random.Random(0), [ChatMessageUser(content="The task.")]
    for _ in range(turns):
        reasoning = chance.choice(["", "", "<think>Hm.</think>"])
        messages.append(ChatMessageAssistant(content=f"{reasoning}So{words(3, chance)}"))
        kinds = chance.choices([ChatMessageTool, ChatMessageUser, ChatMessageSystem], [9, 2, 1], k=2)
        messages += [kind(content=words(3, chance)) for kind in kinds[: chance.choice([0, 1, 1, 1, 2])]]
    return messages


@pytest.mark.parametrize("name", APPENDING | REWRITING)
def test_each_turn_has_the_prompt_of_its_whole_context(tiny_model, name):
    options = ChatOptions(chat_template=(APPENDING | REWRITING)[name])
    renderer = Renderer(open_checkpoint(tiny_model), options)
    turns = turns_of(conversation(70))
    for turn in [*turns, *turns[40::7]]:
        assert np.array_equal(renderer.observe(turn).prompt, renderer.prompt(turn.context, (), native=False))


@pytest.mark.parametrize("name", APPENDING)
def test_the_messages_rendered_grow_with_the_turns(tiny_model, name, monkeypatch):
    renderer = Renderer(open_checkpoint(tiny_model), ChatOptions(chat_template=APPENDING[name]))
    counts, render = [], renderer.template.render
    monkeypatch.setattr(
        renderer.template, "render", lambda chat, *rest: counts.append(len(chat)) or render(chat, *rest)
    )
    for turn in turns_of(conversation(400)):
        renderer.observe(turn)
    assert sum(counts) < 400 * 30


def test_a_message_that_is_edited_between_readings_is_read_anew(tiny_model):
    renderer, messages = Renderer(open_checkpoint(tiny_model), ChatOptions()), conversation(50)
    earlier = turns_of(messages)[-2]
    renderer.observe(earlier)
    messages[9].content = "Edited."
    assert "Edited." in renderer.tokenizer.decode(renderer.observe(turns_of(messages)[-1]).prompt)


@pytest.mark.parametrize("kind", ["bytes", "trimmed", "prefix space", "metaspace", "one word"])
def test_a_text_in_segments_has_the_tokens_of_the_whole(kind, monkeypatch):
    chance, tokenizer = random.Random(0), Tokenizer(models.BPE())
    if kind == "metaspace":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    elif kind == "one word":
        tokenizer.normalizer = normalizers.Prepend("▁")
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=kind == "prefix space")
        tokenizer.post_processor = processors.ByteLevel(trim_offsets=kind == "trimmed")
    trainer = trainers.BpeTrainer(vocab_size=70, show_progress=False)
    tokenizer.train_from_iterator([words(50, chance) for _ in range(50)], trainer)
    monkeypatch.setattr("probe_monitor.engine.chat.encoding.SEGMENT", 500)
    text = words(4000, chance) + "a" * 3001 + words(500, chance) + " " * 2001 + words(500, chance)
    assert encode(tokenizer, text).tolist() == tokenizer.encode(text).ids
