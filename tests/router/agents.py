"""Requests in the shapes that Claude Code and Codex give them."""

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
BILLING = "x-anthropic-billing-header: cc_version=2.1; cch={};"
CACHED = {"cache_control": {"type": "ephemeral"}}


def text(words, kind="text", **more):
    return {"type": kind, "text": words, **more}


def claude_code(nonce="0"):
    said = [
        {"type": "thinking", "thinking": "I should read it.", "signature": "s"},
        text("Reading it."),
        {"type": "tool_use", "id": "toolu_1", "name": "Read", "input": {"path": "é.py"}},
    ]
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": [text("a"), text("b")]}
    return {
        "model": "mock",
        "max_tokens": 8,
        "system": [
            text(BILLING.format(nonce)),
            text("You code.", **CACHED),
            text("Be brief. " * 40),
        ],
        "tools": [
            {"name": "Read", "description": "Reads a file.", "input_schema": SCHEMA},
            {"name": "Late", "input_schema": SCHEMA, "strict": True, "defer_loading": True},
        ],
        "messages": [
            {"role": "user", "content": [text("<reminder>Today</reminder>"), text("Fix it.")]},
            {"role": "assistant", "content": said},
            {"role": "user", "content": [result, text("Go on.", **CACHED)]},
            {"role": "system", "content": "The file has changed."},
            {"role": "user", "content": "And now?"},
        ],
        "metadata": {"user_id": "u"},
        "thinking": {"type": "disabled"},
    }


def codex():
    function = {"type": "function", "description": "Runs.", "parameters": SCHEMA, "strict": False}
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    thought = [text("I should look.", "reasoning_text")]
    return {
        "model": "mock",
        "max_output_tokens": 16,
        "instructions": "You are a coding agent. " * 20,
        "tools": [
            function | {"name": "shell"},
            {"type": "custom", "name": "apply_patch", "description": "Edits.", "format": grammar},
            {
                "type": "namespace",
                "name": "mcp",
                "description": "M",
                "tools": [function | {"name": "f"}],
            },
            {"type": "web_search"},
        ],
        "input": [
            {"type": "message", "role": "developer", "content": [text("Sandbox.", "input_text")]},
            {"type": "message", "role": "user", "content": [text("Fix it.", "input_text")]},
            {"type": "reasoning", "summary": [], "content": thought},
            {"type": "message", "role": "assistant", "content": [text("Looking.", "output_text")]},
            {
                "type": "function_call",
                "call_id": "1",
                "name": "f",
                "namespace": "mcp",
                "arguments": "{}",
            },
            {"type": "function_call_output", "call_id": "1", "output": "done"},
            {"type": "custom_tool_call", "call_id": "2", "name": "apply_patch", "input": "*** é\n"},
            {"type": "custom_tool_call_output", "call_id": "2", "output": "ok"},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": {"effort": "high"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "k",
    }
