"""The rules for what requests nest: messages, their parts and tools, in each API's own form.

Apps send a model's earlier answers back as the SDK gave them. What the SDKs add to an answer for
their own use (`parsed`, `annotations`, `index`) is not listed, and so is dropped. So are the keys
that choose a cache, such as `cache_control` and vLLM's `uuid`, and the ids that would link turns.
"""

from . import rules
from .rules import ByType, Each, Refuse, Rule, Rules, Shape, TextOr, data, flag, same, schema, text
from .spellings import Arguments, ChatTurns, Filled, Numbered, Plain, UserTurn, Usual

STORED = Refuse("it needs something stored, and this service stores nothing", "send the content")
FETCHED = Refuse("nothing is fetched", "send the media inline")

_DATA_URL = rules.Media(
    r"data:([A-Za-z0-9_.+-]{1,80}/[A-Za-z0-9_.+-]{1,80})(?:;[^;,]{0,300}){0,8};base64,"
)
_ATTACHMENT = rules.Attachment(_DATA_URL.head, bare=True)
INLINE = rules.Media(_DATA_URL.head, bare=True)
_EXTENSIONS = "pdf txt md csv tsv json xml html rtf odt doc docx ppt pptx xls xlsx"
_MEDIA = TextOr(Shape({"url": _DATA_URL, "detail": Usual(text, ("auto",))}), string=_DATA_URL)
_INPUT_AUDIO = Shape({"data": INLINE, "format": text})
_FILE: Rules = {
    "file_data": _ATTACHMENT,
    "filename": rules.FileName(tuple(_EXTENSIONS.split())),
    "file_id": STORED,
    "file_url": FETCHED,
}
_FUNCTION_FIELDS = {**same(text, "name description"), "parameters": schema, "strict": flag}
_CUSTOM_TOOL: Rules = {"name": text, "description": text, "format": data}

# Chat Completions. In every API, a tool that the app does not run itself is dropped.

FUNCTION = Shape(_FUNCTION_FIELDS)
_CHAT_TOOL = ByType(
    {"function": {"function": FUNCTION}, "custom": {"custom": Shape(_CUSTOM_TOOL)}}, code=None
)
CHAT_TOOLS = Usual(Each(Filled(_CHAT_TOOL, {"type": "function"})), ([],))
_CHAT_PART = ByType(
    {
        **dict.fromkeys(("text", "input_text", "output_text"), same(text, "text")),
        "refusal": {"refusal": text},
        "thinking": {"thinking": text},
        "reasoning": same(text, "reasoning text"),
        "tool_reference": {"name": text},
        "image_url": {"image_url": _MEDIA},
        "input_image": {"image_url": _DATA_URL},
        "audio_url": {"audio_url": _MEDIA},
        "video_url": {"video_url": _MEDIA},
        "input_audio": {"input_audio": _INPUT_AUDIO},
        "file": {"file": Shape(_FILE)},
    },
    # Frameworks repeat a message's `tool_calls` as parts.
    dropped=("tool_call", "tool_use", "function_call", "redacted_thinking"),
)
CHAT_CONTENT = TextOr(Each(TextOr(_CHAT_PART)))
_FUNCTION_CALL = Shape({"name": text, "arguments": Arguments(data)})
_TOOL_CALL = Shape(
    {**same(text, "id type"), "function": _FUNCTION_CALL, "custom": Shape(same(text, "name input"))}
)
_TOOL_CALLS = Usual(Each(Filled(_TOOL_CALL, {"type": "function"})), ([],))
_CHAT_MESSAGE = Shape(
    {
        **same(text, "role name refusal reasoning reasoning_content tool_call_id task"),
        "content": Plain(CHAT_CONTENT, "text"),
        "tools": CHAT_TOOLS,
        "tool_calls": _TOOL_CALLS,
        "function_call": _FUNCTION_CALL,
    },
    nullable=("content",),
)
_CHAT_TURNS = Numbered(Each(_CHAT_MESSAGE), ("tool_call_id",), "tool_calls", ("id",))
# A tool's message names the tool, which servers look up. Any other names a person or an agent.
CHAT_MESSAGES = ChatTurns(_CHAT_TURNS, ("tool", "function"))
NAMED_MESSAGES = ChatTurns(
    _CHAT_TURNS, ("tool", "function", "system", "developer", "user", "assistant")
)

# Responses.

_APP_TOOLS: dict[str, Rules] = {
    "function": {**_FUNCTION_FIELDS, "defer_loading": flag, "output_schema": data},
    "custom": {**_CUSTOM_TOOL, "defer_loading": flag},
}
_RESPONSE_TOOL = ByType(
    {
        **_APP_TOOLS,
        "namespace": {
            **same(text, "name description"),
            "tools": Each(ByType(_APP_TOOLS, code=None)),
        },
        "tool_search": {**same(text, "description execution"), "parameters": schema},
        "shell": {"environment": Shape({"type": text})},
        "computer_use_preview": {
            **same(rules.integer, "display_width display_height"),
            "environment": text,
        },
        **{kind: {} for kind in ("local_shell", "apply_patch", "computer")},
    },
    code=None,
    only={"tool_search": ("execution", ("client",)), "shell": ("environment", (None, "local"))},
)
RESPONSE_TOOLS = Each(_RESPONSE_TOOL)
_RESPONSE_PART = ByType(
    {
        **dict.fromkeys(
            ("input_text", "output_text", "reasoning_text", "summary_text"), same(text, "text")
        ),
        "refusal": {"refusal": text},
        "encrypted_content": {"encrypted_content": text},
        "input_image": {"image_url": _DATA_URL, "detail": text, "file_id": STORED},
        "input_audio": {"input_audio": _INPUT_AUDIO},
        "input_file": {**_FILE, "detail": text},
    },
    dropped=("reasoning",),
)
_RESPONSE_CONTENT = TextOr(Each(_RESPONSE_PART))
_RESPONSE_TEXT = Plain(_RESPONSE_CONTENT, "input_text")
_CALL: Rules = same(text, "call_id name namespace")
_STEP: Rules = same(text, "call_id status")
_SHELL_OUTPUT = Shape(
    {**same(text, "stdout stderr"), "outcome": Shape({"type": text, "exit_code": rules.integer})}
)
_SCREENSHOT = Shape({"type": text, "image_url": _DATA_URL, "file_id": STORED})
_RESPONSE_ITEM = ByType(
    {
        "message": {**same(text, "role phase"), "content": _RESPONSE_TEXT},
        "agent_message": {**same(text, "author recipient"), "content": _RESPONSE_CONTENT},
        "reasoning": {**same(_RESPONSE_CONTENT, "summary content"), "encrypted_content": text},
        "function_call": {**_CALL, "arguments": Arguments(text)},
        "function_call_output": {**_CALL, "output": _RESPONSE_TEXT},
        "custom_tool_call": {**_CALL, "input": text},
        "custom_tool_call_output": {**_CALL, "output": _RESPONSE_TEXT},
        "additional_tools": {"role": text, "tools": RESPONSE_TOOLS},
        "tool_search_call": {**_STEP, "execution": text, "arguments": data},
        "tool_search_output": {**_STEP, "execution": text, "tools": RESPONSE_TOOLS},
        "local_shell_call": {**_STEP, "action": data},
        "local_shell_call_output": {**_STEP, **same(text, "id output")},  # Its `id` is the call's.
        "shell_call": {**_STEP, "action": data},
        "shell_call_output": {**_STEP, "output": Each(_SHELL_OUTPUT)},
        "apply_patch_call": {**_STEP, "operation": data},
        "apply_patch_call_output": {**_STEP, "output": text},
        "computer_call": {**_STEP, **same(data, "action actions")},
        "computer_call_output": {**_STEP, "output": _SCREENSHOT},
    },
    # What another service's own tools did, in a conversation that began there.
    dropped=(
        *("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"),
        *("mcp_call", "mcp_list_tools", "mcp_approval_request", "mcp_approval_response"),
    ),
)
RESPONSE_INPUT = UserTurn(
    Numbered(Each(Filled(_RESPONSE_ITEM, {"type": "message"})), ("call_id", "id"))
)

# Messages. llama.cpp and Ollama skip a block that they do not know, so it is dropped.

_ANTHROPIC_TOOL = Filled(
    ByType(
        {
            "custom": {
                "type": Usual(text, ("custom",)),
                **same(text, "description"),
                "input_schema": schema,
                "input_examples": data,
                "eager_input_streaming": flag,
            },
            "bash_*": {},
            "memory_*": {},
            "text_editor_*": {"max_characters": rules.integer},
            "computer_*": same(rules.integer, "display_width_px display_height_px display_number"),
        },
        common={"name": text, **same(flag, "strict defer_loading")},
        code=None,
    ),
    {"type": "custom"},
)
ANTHROPIC_TOOLS = Usual(Each(_ANTHROPIC_TOOL), ([],))
_TEXT_BLOCK: Rules = {"text": text}
_BASE64_SOURCE: Rules = {"media_type": text, "data": INLINE}
_IMAGE_BLOCK: Rules = {"source": ByType({"base64": _BASE64_SOURCE}, code="media_not_inline")}


def _blocks(kinds: dict[str, Rules]) -> Rule:
    return TextOr(Each(ByType(kinds, code=None)))


TEXT_BLOCKS = _blocks({"text": _TEXT_BLOCK})
_DOCUMENT_SOURCE = ByType(
    {
        "base64": {**_BASE64_SOURCE, "data": _ATTACHMENT},
        "text": {"media_type": text, "data": text},
        "content": {"content": _blocks({"text": _TEXT_BLOCK, "image": _IMAGE_BLOCK})},
    },
    code="media_not_inline",
)
_RESULT_BLOCKS: dict[str, Rules] = {
    "text": _TEXT_BLOCK,
    "image": _IMAGE_BLOCK,
    "document": {"source": _DOCUMENT_SOURCE, "title": text, "context": text},
    "search_result": {"source": text, "title": text, "content": TEXT_BLOCKS},
    "tool_reference": {"tool_name": text},
}
_TOOL_CHANGE: Rules = {"tool": Shape({**same(text, "type name"), "definition": _ANTHROPIC_TOOL})}
_MESSAGE_BLOCKS: dict[str, Rules] = {
    **_RESULT_BLOCKS,
    "thinking": {"thinking": text, "signature": text},
    "redacted_thinking": {"data": text},
    "tool_use": {"id": text, "name": text, "input": data},
    "tool_result": {
        "tool_use_id": text,
        "content": Plain(_blocks(_RESULT_BLOCKS), "text"),
        "is_error": Usual(flag, (False,)),
    },
    "tool_addition": _TOOL_CHANGE,
    "tool_removal": _TOOL_CHANGE,
}
_ANTHROPIC_MESSAGE = Shape({"role": text, "content": Plain(_blocks(_MESSAGE_BLOCKS), "text")})
ANTHROPIC_MESSAGES = Numbered(Each(_ANTHROPIC_MESSAGE), (), "content", ("id", "tool_use_id"))

# Ollama.

_OLLAMA_MESSAGE = Shape(
    {
        **same(Usual(text, ("",)), "role content thinking tool_name tool_call_id"),
        "images": Usual(Each(INLINE), ([],)),
        "tool_calls": _TOOL_CALLS,
    }
)
OLLAMA_MESSAGES = Numbered(Each(_OLLAMA_MESSAGE), ("tool_call_id",), "tool_calls", ("id",))

# Reranking and scoring: texts, or vLLM's objects with media.

SCORED = Each(TextOr(Shape({"content": CHAT_CONTENT, "text": text})), lone=True)
