"""A scripted checkpoint that plays an agent: each tool result in the history moves it on to its next turn."""

import json

import transformers
from scripted_model import TEMPLATE, save_scripted

TURNS = [
    [
        *("<think>", "Two cities.", "</think>", "Looking.", "<tool_call>"),
        *('{"name": "weather", "arguments": {"city": "Pa', 'ris"}}', "</tool_call>"),
    ],
    ["\n<tool_", 'call>{"name": "weather", "arguments": {"city": "Köln"}}</tool', "_call>"],
    ["Rain ", "in both."],
]


def save_agent(folder, turns=TURNS, context=8192, template=TEMPLATE):
    """A turn ends on an end token of its own, from which the next one starts."""
    ends = [f"<turn{number}>" for number in range(1, len(turns))]
    start = f"{{{{ {['<go>', *ends]}[messages | selectattr('role', 'eq', 'tool') | list | length] }}}}"
    pieces = [piece for turn, end in zip(turns, [*ends, None], strict=True) for piece in [*turn, end] if piece]
    template = template.replace("<go>", f"{{% if add_generation_prompt %}}{start}{{% endif %}}")
    save_scripted(folder, pieces, template)
    ids = transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids(["</s>", *ends])
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ids, "do_sample": False}))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": context}))
    return folder
