"""A tiny chat model, and real servers of it."""

import json
import time
from contextlib import contextmanager
from http.client import HTTPConnection

import openai
import psutil
import torch
import transformers
from models.tiny_models import byte_pair_tokenizer
from prometheus_client.parser import text_string_to_metric_families

from potluck.bench.serving.servers import POTLUCK, serving

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}\n{% endif %}{% if loud %}!{% endif %}"
    "{% for m in messages %}{{ m.role }}:{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<call>\n{{ call.function | tojson }}\n</call>{% endfor %}"
    "</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
CONTEXT = 8192


def save_llama(folder):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=320, max_position_embeddings=CONTEXT, initializer_range=0.3, eos_token_id=0, **sizes
    )
    model, tokenizer = transformers.LlamaForCausalLM(config).eval(), byte_pair_tokenizer()
    tokenizer.chat_template = TEMPLATE
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Reference(folder, model, tokenizer)


class Reference:
    """What transformers itself makes of a model."""

    def __init__(self, folder, model, tokenizer):
        self.folder, self.model, self.tokenizer = folder, model, tokenizer

    def tokens(self, prompt):
        if isinstance(prompt, str):
            return self.tokenizer(prompt).input_ids
        if isinstance(prompt[0], int):
            return prompt
        return self.tokenizer.apply_chat_template(prompt, add_generation_prompt=True).input_ids

    def greedy(self, prompt, count, **options):
        ids = torch.tensor([self.tokens(prompt)])
        return self.model.generate(ids, max_new_tokens=count, do_sample=False, **options)[
            0, ids.shape[1] :
        ].tolist()

    def text(self, prompt, count, **options):
        return self.tokenizer.decode(self.greedy(prompt, count, **options), skip_special_tokens=True)

    @torch.no_grad()
    def logprobs(self, tokens):
        return self.model(torch.tensor([tokens])).logits[0].log_softmax(-1)


class Served:
    def __init__(self, server, key):
        self.process, self.address, self.url, self.log, self.key = (
            server.process,
            server.address,
            server.url,
            server.log,
            key,
        )
        self.client = openai.OpenAI(
            base_url=f"{server.url}/v1", api_key=key or "none", max_retries=0, timeout=120
        )

    def complete(self, prompt, max_tokens=8, temperature=0, **options):
        return self.client.completions.create(
            model="tiny", prompt=prompt, max_tokens=max_tokens, temperature=temperature, **options
        )

    def chat(self, messages, temperature=0, **options):
        return self.client.chat.completions.create(
            model="tiny", messages=messages, temperature=temperature, **options
        )

    def endless(self, prompt="a", **options):
        """A stream that has begun, and goes on for long."""
        stream = self.complete(
            prompt, stream=True, extra_body={"ignore_eos": True}, **{"max_tokens": 8000} | options
        )
        return stream, next(stream)

    def http(self, path, body=None, method=None, **headers):
        """The response, which has been read into `data`."""
        connection = HTTPConnection(self.address, timeout=120)
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        headers = ({"Authorization": f"Bearer {self.key}"} if self.key else {}) | headers
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
        response = connection.getresponse()
        response.data = response.read()
        connection.close()
        return response

    def replicas(self):
        """Their processes, in order."""
        children = sorted(
            psutil.Process(self.process.pid).children(), key=lambda each: (each.create_time(), each.pid)
        )
        return [child for child in children if "spawn_main" in " ".join(child.cmdline())]

    def metric(self, name):
        """Its samples' values."""
        families = text_string_to_metric_families(self.http("/metrics").data.decode())
        return [
            each.value for family in families for each in family.samples if each.name == f"potluck_{name}"
        ]


def eventually(holds):
    deadline = time.monotonic() + 120
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextmanager
def served(folder, *flags, key=None):
    layout = [] if {"--replicas", "--devices"} & {*flags} else ["--devices", "cpu"]
    keyed = ["--api-key", key] if key else []
    with serving([*POTLUCK, "--model", folder, "--name", "tiny", *layout, *keyed, *flags]) as server:
        with (result := Served(server, key)).client:
            yield result
        assert "Traceback" not in (log := server.log.read_text()), log
