"""Says in words how to apply request-table.json. `make.py` puts this at that file's head."""

TABLE = {
    "version": "The version of this file's layout.",
    "routes": "What becomes of a POST to each path. See `route` in this legend.",
    "parts": "Shared pieces. An object with the key `$ref` stands for the piece that it points to.",
    "reads": "By server and path, the fields that meet their rule; all, if the path is not listed. "
    "Drop the rest.",
    "always": "Fields that meet their rule even if the server does not read them.",
    "guarded": "A model's `extra_fields` name meets the route's rule, unless it is `renamed`. One "
    "of letters, digits and underscores is kept as `data` if its lower case is neither the "
    "route's nor listed here.",
    "prefix": "To find a route, remove the query, empty segments and this leading pattern. Then "
    "put /v1 before a path that does not start with /api/.",
    "other_paths": "Further paths, each with the route that it stands for.",
    "name_extras": "An unpublished model name stands for the one published name that equals it "
    "in lower case and without this pattern.",
    "local_answers": "Names and versions for the answers that the client writes itself.",
    "listings": "GET paths that the client answers from the manifest.",
    "one_model": "The start of a GET path that names one model.",
    "audio_formats": "The content type of a form's file, by its extension.",
    "limits": "The largest request, and the longest names in `underseal-dropped`.",
}

ROUTE = {
    "fields": "Groups of rules by field. Merge them, the later winning, and apply them as a shape.",
    "nullable": "That shape's `nullable`.",
    "extras": "Rules that replace those of `fields` if the model's `extra_fields` has this name.",
    "renamed": "Next, move each of these fields to its new name, in order, over any value there.",
    "whole": "Next, apply this rule to the whole request.",
    "forced": "Next, set these fields, and set `model` to the published name.",
    "streams": "Unless null, always send `stream`, with this as its default.",
    "packs": "Set `encoding_format` to base64 if it is absent or float, and the app gave no "
    "`embed_dtype` or `endianness`. Then give the app floats.",
    "named_by": "The first of these fields that is not empty names the model.",
    "form": "The body is multipart/form-data, not JSON.",
    "ends": "What marks a stream's last event.",
    "limits": "For the gateway: the fields that bound the output.",
    "paired": "For the gateway: fields whose items are read in pairs.",
}

RULES = {
    "data": "Keep any JSON, with its key order and the spelling of its numbers.",
    "drop": "Leave it out, and name it as dropped.",
    "text": "Take a string.",
    "flag": "Take true or false.",
    "number": "Take a finite number. Keep an integer's digits, and write any other whole number "
    "below 2^53 as an integer. Write the rest with the fewest digits that read back: with a point "
    "from 0.00001 to below 1e16, and otherwise like 1.5e21 or 1e-7.",
    "integer": "Take a whole number, within `bounds` if given. A null upper bound is none.",
    "tokens": "Take a list of integers.",
    "prompts": "Take a string, a list of integers, or a list of one of those two kinds.",
    "media": "Take a URL that starts with the pattern `head`, and rewrite that start as "
    "data:GROUP;base64, with the pattern's group. With `bare`, keep a string that has no colon. "
    "Refuse other strings as media_not_inline.",
    "file_name": "Write file.EXT if the extension in lower case is among `extensions`, else file.",
    "refuse": "Leave out an empty string, an empty list or a `harmless` value, where 0 equals "
    "false and 1 true. Refuse any other as unsupported_field, with `reason` and `advice`.",
    "each": "Take a list, and apply `item` to each member. With `lone`, apply it to a non-list.",
    "text_or": "Apply `string` to a string, and `longer` to anything else.",
    "shape": "Take an object, and sort its keys. Apply `rules` by key, and `others` to the rest. "
    "Leave out a null, unless its key is `nullable`.",
    "by_type": "Take an object as a shape: its type, `common`, and the rules that `kinds` has for "
    "its type, where _* stands for _ and eight digits. Drop a type that is in `only` unless the "
    "key given there, or its object's type, has a value given there. Drop an unlisted type if it "
    "is in `dropped` or `code` is null, and otherwise refuse it with `code`.",
    "usual": "Apply `inner`, and leave out a result that is in `assumed`.",
    "plain": "Keep a string. Otherwise apply `inner`, and write a list of just one non-empty text "
    "as that text. A part with only a text and the type `kind` counts as its text.",
    "filled": "Give an object the `defaults` for keys that are absent or null. Apply `inner`.",
    "user_turn": "Write a string as a list of one message with the role user and that content. "
    "Apply `inner`.",
    "arguments": "Apply `inner`. From a string of JSON, remove the white space between its tokens, "
    "unless it is past the limit of depth.",
    "numbered": "Apply `inner`. Rename the ids under each message's `keys`, then under the "
    "`part_keys` of its list `parts`, to call00001 and so on, as each first appears. Keep an id "
    "that matches all of `keeps`.",
    "chat_turns": "Apply `inner`. Drop a message's name unless its role is in `named`. Write empty "
    "or absent content beside tool_calls as null.",
    "instructions": "If the request has no instructions, and its input starts with a system "
    "message of non-empty string content and goes on, move that content to instructions.",
}

LEGEND = {
    "about": "An object with the key `rule` says what to send in place of a value. A value that "
    "it does not take is refused as invalid_field. requests.json has examples.",
    "strings": "Write UTF-8, with U+FFFD for half a surrogate pair. Escape only the quote, the "
    "backslash and what is below U+0020, in JSON's short form or else in lower-case hex.",
    "tool_choice": "If a tool was dropped, refuse as unsupported_field a tool_choice that names a "
    "tool or a type that is not left, or that requires a tool when none is.",
    "table": TABLE,
    "route": ROUTE,
    "rule": RULES,
}
