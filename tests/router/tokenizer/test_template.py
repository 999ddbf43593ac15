import copy

import pytest

from router.protocol.errors import ApiError
from router.tokenizer.dialect import GENERIC, SGLANG, VLLM
from router.tokenizer.template import ChatTemplates

PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }};{% endfor %}"
PARTS = "{% for m in messages %}{% for p in m['content'] %}({{ p.text }}){% endfor %}{% endfor %}"
HI = [{"role": "user", "content": "hi"}]
TWO_PARTS = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
TOOL = {"function": {"parameters": {}, "extra": 1, "name": "f"}, "type": "function"}


def render(source, messages=HI, dialect=VLLM, **fields):
    fields["messages"] = messages
    before = copy.deepcopy(fields)
    text = ChatTemplates(source, {}).render(fields, dialect).text
    assert fields == before
    return text


def test_parts_and_null_content_take_the_form_that_the_template_reads():
    messages = [{"role": "user", "content": TWO_PARTS}, {"role": "assistant", "content": None}]
    assert render(PLAIN, messages) == "[user]a\nb;[assistant];"
    assert render(PLAIN, messages, SGLANG) == "[user]a b;[assistant];"
    assert render(PARTS, messages + HI) == "(a)(b)(hi)"
    result = [{"role": "tool", "content": TWO_PARTS}]
    assert render(PARTS + "{{ messages[0].content }}", result).endswith("a\nb")


def test_tools_are_rewritten_for_vllm_only():
    source = "{{ tools[0].function | tojson }}"
    assert render(source, tools=[TOOL]) == '{"name": "f", "description": null, "parameters": {}}'
    assert render(source, HI, SGLANG, tools=[TOOL]) == '{"parameters": {}, "extra": 1, "name": "f"}'


def test_a_separate_template_for_tools_is_used():
    sources = {"default": "plain", "tool_use": "tools"}
    assert (render(sources), render(sources, tools=[TOOL])) == ("plain", "tools")


@pytest.mark.parametrize(
    ("sent", "seen"), [('{"x": 1}', '{"x": 1}'), ("", "{}"), ("{oops", "{}"), ("[1]", "{}")]
)
def test_call_arguments_are_parsed(sent, seen):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": sent}}]}
    assert render("{{ messages[0].tool_calls[0].function.arguments | tojson }}", [call]) == seen


def test_reasoning_has_both_names_and_empty_calls_are_dropped():
    source = "{% set m = messages[0] %}{{ m.reasoning, m.reasoning_content, 'tool_calls' in m }}"
    message = {"role": "assistant", "content": "", "reasoning": "hm", "tool_calls": []}
    assert render(source, [message]) == "('hm', 'hm', False)"


def test_request_fields_become_variables():
    source = "{{ enable_thinking }} {{ documents }} {{ add_generation_prompt }}"
    assert render(source, reasoning_effort="none") == "False None True"
    fields = {
        "reasoning_effort": "none",
        "chat_template_kwargs": {"enable_thinking": True, "messages": 1},
        "documents": ["d"],
        "add_generation_prompt": False,
    }
    assert render(source, **fields) == "True ['d'] False"
    assert render(source, HI, SGLANG, **fields) == "True None True"


def test_developer_messages_join_the_system_prompt_unless_the_template_knows_them():
    messages = [{"role": "system", "content": "s"}, *HI, {"role": "developer", "content": "d"}]
    assert render(PLAIN, messages) == "[system]s\n\nd;[user]hi;"
    assert render(PARTS, messages) == "(s\n\nd)(hi)"
    assert render(PLAIN + "{# 'developer' #}", messages) == "[system]s;[user]hi;[developer]d;"


def test_the_billing_header_is_dropped():
    system = {"role": "system", "content": "x-anthropic-billing-header: 1\nBe brief."}
    assert render(PLAIN, [system]) == "[system]Be brief.;"


@pytest.mark.parametrize("source", [PLAIN, PLAIN.replace("m.content", "m.content | trim"), PARTS])
def test_an_open_message_ends_as_in_transformers(with_template, source):
    tokenizer = with_template(source)
    content = [{"type": "text", "text": "It is "}] if source == PARTS else "It is "
    messages = [{"role": "assistant", "content": content}]
    expected = tokenizer.hf.apply_chat_template(messages, continue_final_message=True).input_ids
    fields = {"messages": messages, "continue_final_message": True}
    assert tokenizer.chat_token_ids(fields).tolist() == expected


def test_bos_comes_once(tokenizer_named):
    tokenizer = tokenizer_named("llama")
    assert tokenizer.chat_token_ids({"messages": HI}).count(tokenizer.hf.bos_token_id) == 1
    assert tokenizer.text_token_ids("hi").count(tokenizer.hf.bos_token_id) == 1


@pytest.mark.parametrize(
    ("source", "fields", "cause"),
    [
        (None, {}, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", {}, "roles must alternate"),
        ("{{ messages[0].clear() }}", {}, "unsafe"),
        (PLAIN, {"messages": []}, "at least one"),
        (PLAIN, {"messages": ["hi"]}, r"messages\[0\]"),
        (PLAIN, {"messages": [{"role": "user", "content": 3}]}, "content"),
        (PLAIN, {"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "without text"),
        (PLAIN, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image"),
        (PLAIN, {"messages": [{"role": "user", "content": "\ud800"}]}, "Unicode"),
        (PLAIN, {"tools": "all"}, "tools"),
        (PLAIN, {"chat_template": "mine"}, "own template"),
        (PLAIN, {"chat_template_kwargs": {"chat_template": "mine"}}, "own template"),
        (PLAIN, {"continue_final_message": True, "add_generation_prompt": True}, "cannot be true"),
    ],
)
def test_refusals_name_their_cause(with_template, source, fields, cause):
    with pytest.raises(ApiError, match=cause) as refusal:
        with_template(source).chat_token_ids({"messages": HI} | fields)
    assert refusal.value.status == 400


@pytest.mark.parametrize(
    ("source", "takers"),
    [
        ("{% for m in messages %}{{ m.content }}{% endfor %}", [GENERIC, VLLM, SGLANG]),
        ("{{ messages[0].content }}{{ messages[-1].content }}", [VLLM]),
        ("{{ strftime_now('%Y') }}{{ messages }}", []),
    ],
    ids=["shown", "dropped", "needs a helper"],
)
def test_a_system_message_stays_in_mid_chat_only_where_the_engine_would_leave_it(source, takers):
    templates = ChatTemplates(source, {})
    assert [
        each for each in (GENERIC, VLLM, SGLANG) if templates.habits(each).takes_late_system
    ] == takers
