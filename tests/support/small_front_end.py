"""A sound front end with bytes for tokens, whose model is its own puppet. Tests choose a fault."""

import http.server
import json
import re
import threading
from types import SimpleNamespace

from pytest_vllm_guard.live.client import ServerClient
from pytest_vllm_guard.live.kinds import schemas
from pytest_vllm_guard.live.kinds.subject import Subject
from tests.support import scripted_server

END, START, CONTEXT = 256, 257, 700
SPECIAL = {END: "</s>", START: "<s>"}
CALL = re.compile(r"<call>(.*?)</call>", re.DOTALL)


def encode(text, **_):
    pieces = re.split("(</s>)", text)
    return [token for each in pieces for token in ([END] if each == "</s>" else each.encode())]


def decode(tokens, skip_special_tokens=False):
    spelled = {token: text.encode() * (not skip_special_tokens) for token, text in SPECIAL.items()}
    return b"".join(spelled[t] if t in spelled else bytes([t]) for t in tokens).decode(
        "utf-8", "replace"
    )


def rendered(messages):
    def turn(message):
        calls = (each["function"] for each in message.get("tool_calls", ()))
        said = "".join(f'<call>["{e["name"]}", {e["arguments"]}]</call>' for e in calls)
        thought = f"({message['reasoning']})" if "reasoning" in message else ""
        return f"{message['role']}:{thought}{message['content']}{said}</s>"

    return encode(
        "".join(map(turn, messages)) + "assistant:" * (messages[-1]["role"] != "assistant")
    )


def example(schema, root):
    if "$ref" in schema:
        return example(*root["$defs"].values(), root)
    if parts := schema.get("allOf"):
        return {key: value for each in parts for key, value in example(each, root).items()}
    if "properties" in schema:
        return {key: example(each, root) for key, each in schema["properties"].items()}
    values = [*schema.get("enum", ()), schema.get("minimum"), {}, [], False, "7", "77", [True] * 2]
    return next(each for each in values if not any(schemas.broken(schema, each, root)))


class FrontEnd(http.server.ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, fault="", reasons=True):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.fault, self.reasons = f"http://127.0.0.1:{self.server_port}", fault, reasons
        self.scripts, self.compared, self.answered = {}, [], []
        self.images = set()
        self.tokenizer = SimpleNamespace(
            encode=encode,
            backend_tokenizer=SimpleNamespace(decode=decode),
            eos_token_id=END,
            added_tokens_decoder=dict.fromkeys(SPECIAL, SimpleNamespace(special=True)),
            get_vocab=dict,
            get_added_vocab=dict,
        )
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def script(self, request_id, tokens, favourites=()):
        self.scripts[request_id] = tokens * (self.fault != "the script is lost")

    def compare(self, name, tokens, tables):
        self.compared.append(name)

    def subject(self, seed=0):
        parsers = {"tool_parser": "small", "has_reasoning_parser": self.reasons}
        client = ServerClient(self.url)
        return Subject(client, "m", CONTEXT, seed, puppet=self, has_template=True, **parsers)

    def under_its_grammar(self, asked, tokens):
        thought, _, text = decode(tokens).removesuffix("</s>").rpartition(")")
        tool, shape = asked.get("tools", [{}])[0].get("function"), asked.get("response_format")
        is_forced = asked.get("tool_choice", "auto") != "auto"
        if is_forced and self.fault != "a forced call is not masked":
            text = f"<call>{json.dumps([tool['name'], example(tool['parameters'], {})])}</call>"
        elif shape and (not CALL.match(text) or self.fault == "a format masks calls"):
            schema = shape.get("json_schema", {}).get("schema", {"type": "object"})
            if self.fault == "the mask lets a stop token through" and "<s>" in text:
                return tokens
            try:
                is_valid = "s>" not in text and not any(schemas.broken(schema, json.loads(text)))
            except ValueError:
                is_valid = False
            if not (is_valid or (self.fault == "allOf is ignored" and "allOf" in schema)):
                text = json.dumps(example(schema, schema))
        else:
            return tokens
        return encode(f"{thought}{')' * bool(thought)}{text}</s>")

    def generate(self, asked, prompt):
        """Returns the tokens, their text, and why they ended."""
        fault, least = self.fault, asked.get("min_tokens", 0) * (self.fault != "min_tokens is lost")
        script = self.under_its_grammar(asked, self.scripts.get(asked["request_id"], []))
        limit = asked.get("max_tokens") or asked["max_output_tokens"]
        limit = min(limit, CONTEXT - len(prompt)) + (fault == "one token too many")
        start, tokens, text = len(decode(prompt, True).rstrip("\ufffd")), [], ""
        start *= not (fault == "a cut prompt is repeated" and decode(prompt).endswith("\ufffd"))
        for token in [*script, *b"These words, again. " * 40][:limit]:
            tokens.append(65 if token == END and len(tokens) < least else token)
            if tokens[-1] in (END, *asked.get("stop_token_ids", ())):
                return tokens, text, "stop"
            skips = asked.get("skip_special_tokens", True) and fault != "special tokens are shown"
            text = decode(prompt + tokens, skips)[start:]
            for string in (each for each in asked.get("stop", ()) if each in text):
                is_kept = asked.get("include_stop_str_in_output") or fault == "a stop string stays"
                return tokens, text[: text.index(string)] + string * is_kept, "stop"
        return tokens, text, "stop" if fault == "every end is a stop" else "length"

    def message_of(self, asked, text):
        message = {}
        if self.reasons and text.startswith("(") and self.fault != "reasoning stays in the text":
            message["reasoning"], _, text = text[1:].partition(")")
        calls = [json.loads(each) for each in CALL.findall(text)] if "tools" in asked else []
        if self.fault == "arguments become strings":
            calls = [(name, {k: str(v) for k, v in given.items()}) for name, given in calls]
        message["tool_calls"] = [
            {"index": place, "function": {"name": name, "arguments": json.dumps(given)}}
            for place, (name, given) in enumerate(calls)
        ]
        is_shown = not calls or self.fault == "a call stays in the text"
        return message | {"content": text if is_shown else CALL.sub("", text)}


class Handler(scripted_server.Handler):
    def do_GET(self):
        answered = self.server.answered
        counts = {"generation_tokens_total": 1 + sum(answered), "num_requests_running": 0}
        counts["request_success_total"] = len(answered)
        answers = {
            "/metrics": "".join(f"vllm:{name} {value}\n" for name, value in counts.items()),
            "/v1/models": {"data": [{"id": "m", "max_model_len": CONTEXT}]},
            "/version": {"version": "0.36.0"},
        }
        self.reply(answers.get(self.path, ""))

    def do_POST(self):
        it, asked = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/detokenize":
            return self.reply({"prompt": decode(asked["tokens"])})
        prompt = asked.get("prompt")
        if prompt is None and it.fault == "the template is broken":
            return self.reply({"error": {"message": "'x' is undefined"}}, 400)
        if images := re.findall(r"data:image/png;base64,[^']*", str(asked)):
            if it.fault == "no images":
                return self.reply({"error": {"message": "m is not a multimodal model"}}, 400)
            is_lost = images[-1] in it.images and it.fault == "a cached image is lost"
            prompt = rendered([{"role": "user", "content": "<image>" * (len(images) - is_lost)}])
            it.images.update(images)
        if prompt is None:
            prompt = rendered(
                asked.get("messages") or [{"role": "user", "content": asked["input"]}]
            )
        prompt = encode(prompt) if isinstance(prompt, str) else prompt
        if self.path == "/tokenize":
            return self.reply({"tokens": prompt})
        reserved = asked.get("max_tokens", 0) * (it.fault == "max_tokens is reserved")
        if len(prompt) + reserved > CONTEXT:
            status = 500 if it.fault == "a long prompt is an error" else 400
            return self.reply({"error": {"message": "beyond the context length"}}, status)
        tokens, text, finish = it.generate(asked, prompt)
        has_left = len(tokens) > 500 and it.fault != "nothing is aborted"
        it.answered.append(1 if has_left else len(tokens))
        if asked.get("stream") and it.fault == "a stream loses its end":
            text = text[:-1]
        if self.path == "/v1/responses":
            return self.respond(asked, prompt, tokens, it.message_of(asked, text), finish)
        choice = {"text": text}
        if "messages" in asked:
            message = choice["delta" if asked.get("stream") else "message"] = it.message_of(
                asked, text
            )
            is_cut = "<call>" in text and it.fault == "a cut call is whole"
            finish = (
                "tool_calls" if is_cut or (message["tool_calls"] and finish == "stop") else finish
            )
        choice |= {"finish_reason": finish, "token_ids": tokens, "prompt_token_ids": prompt}
        choice["logprobs"] = {"top_logprobs": [{f"token_id:{each}": -1} for each in tokens]}
        used = len(tokens) + (it.fault == "the usage is wrong")
        whole = {
            "choices": [choice],
            "usage": {"prompt_tokens": len(prompt), "completion_tokens": used},
        }
        return self.reply(
            f"data: {json.dumps(whole)}\n\ndata: [DONE]" if asked.get("stream") else whole
        )

    def respond(self, asked, prompt, tokens, message, finish):
        texts = {"reasoning": message.get("reasoning", ""), "output": message["content"]}
        response = {
            "status": "completed" if finish == "stop" else "incomplete",
            "usage": {"input_tokens": len(prompt), "output_tokens": len(tokens)},
            "output": [{"type": kind, "content": [{"text": text}]} for kind, text in texts.items()],
        }
        events = [{"type": f"response.{kind}_text.delta", "delta": t} for kind, t in texts.items()]
        events.append({"type": "response.completed", "response": response})
        streamed = "".join(f"data: {json.dumps(each)}\n\n" for each in events)
        self.reply(streamed if asked["stream"] else response)
