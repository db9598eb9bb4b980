"""`trtllm-serve`. Its server has just enough routes for the proxy to get one answer through it."""

import contextlib
import json
import os
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import click
import yaml

from tensorrt_llm import LLM
from tensorrt_llm._fake import OLD, record, script
from tensorrt_llm.logger import LEVELS

_NUMBERS = "port max_beam_width max_batch_size max_num_tokens max_seq_len gpus_per_node"
_TEXTS = """host tokenizer backend reasoning_parser tool_parser server_role disagg_cluster_uri
    metadata_server_config_file otlp_traces_endpoint extra_llm_api_options"""
_SHORT = {
    "tensor_parallel_size": "tp_size",
    "pipeline_parallel_size": "pp_size",
    "context_parallel_size": "cp_size",
    "moe_expert_parallel_size": "ep_size",
    "moe_cluster_parallel_size": "cluster_size",
}


def _params():
    yield click.Argument(["model"])
    yield click.Option(["--log_level"], type=click.Choice(LEVELS))
    for name in ["trust_remote_code"] + ([] if OLD else ["allow_request_chat_template"]):
        yield click.Option([f"--{name}"], is_flag=True, default=None)
    for name in [*_NUMBERS.split(), "num_postprocess_workers"]:
        yield click.Option([f"--{name}"], type=int)
    for name in _TEXTS.split() + ([] if OLD else ["report_addr", "served_model_name"]):
        yield click.Option([f"--{name}"])
    for name, short in _SHORT.items():
        yield click.Option([f"--{short}"] if OLD else [f"--{name}", f"--{short}"], type=int)


def _serve(model, extra_llm_api_options, **flags):
    flags = {name: value for name, value in flags.items() if value is not None}
    written = yaml.safe_load(Path(extra_llm_api_options).read_text())
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
    record("serve", model=model, flags=flags, yaml=written, argv=sys.argv, gpus=gpus)
    own = {"disagg_cluster"}
    own |= set() if OLD else {"internal_request_auth_key", "allow_request_chat_template"}
    LLM(model, **{key: value for key, value in written.items() if key not in own})
    assert flags["port"] or "report_addr" in flags, "port 0 needs --report_addr"
    with ThreadingHTTPServer((flags["host"], flags["port"]), _Handler) as server:
        if "report_addr" in flags:
            partial = Path(flags["report_addr"] + ".tmp")
            partial.write_text(f"{flags['host']}:{server.server_port}\n")
            partial.replace(flags["report_addr"])
        if not script().get("exit"):
            server.serve_forever()


class _Handler(BaseHTTPRequestHandler):
    def handle(self):
        with contextlib.suppress(ConnectionError):  # a probe may give up on a busy machine
            super().handle()

    def do_GET(self):
        if self.path == "/health":
            record("health", port=self.server.server_port)
            self._send(200 if script().get("healthy", True) else 503, "")
        elif self.path == "/v1/models":
            self._send(200, json.dumps({"data": [{"id": "m", "owned_by": "tensorrt_llm"}]}))
        else:
            self._send(404, "{}")

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        params = body["disaggregated_params"]
        reply = {"id": "1", "model": "m", "prompt_token_ids": [1, 5]}
        if params["request_type"] == "context_only":
            params |= {"first_gen_tokens": [9], "ctx_request_id": 1, "encoded_opaque_state": "AA=="}
            choice = {"index": 0, "message": {"content": "R"}, "disaggregated_params": params}
            self._send(200, json.dumps(reply | {"choices": [choice | {"finish_reason": "length"}]}))
        else:
            choice = {"index": 0, "delta": {"content": "Rayleigh."}, "finish_reason": "stop"}
            events = f"data: {json.dumps(reply | {'choices': [choice]})}\n\ndata: [DONE]\n\n"
            self._send(200, events, "text/event-stream")

    def _send(self, status, text, kind="application/json"):
        self.send_response(status)
        self.send_header("content-type", kind)
        self.send_header("content-length", str(len(text)))
        self.send_header("connection", "close")
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *args):
        pass


serve = click.Command("serve", params=list(_params()), callback=_serve)
main = click.Group(commands={"serve": serve})
