import json

TIDE = {
    "name": "tide",
    "description": "High tide at a port",
    "parameters": {"type": "object", "properties": {"port": {"type": "string"}}},
}
TOOLS = [{"type": "function", "function": TIDE}]


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def tool_call(name="tide", arguments=None, id="abc123xyz"):
    function = {"name": name, "arguments": {"port": "Brest"} if arguments is None else arguments}
    return {"id": id, "type": "function", "function": function}


def tool_result(text):
    return {"role": "tool", "content": text, "tool_call_id": "abc123xyz", "name": "tide"}


def chat(*messages, **more):
    return {"messages": list(messages), **more}


def sum_chats(count):
    return [
        chat(
            system("Add the numbers, and count up to the answer."),
            user(f"What is {n} + {n % 3}?"),
            assistant(" ".join(map(str, range((n + n % 3) % 17 + 1)))),
        )
        for n in range(count)
    ]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
