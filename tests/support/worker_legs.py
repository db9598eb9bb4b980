"""The proxy's side of the worker protocol, in as few lines as the worker's tests need."""

import json
import secrets
import socket
from contextlib import contextmanager

from tests.support.worker_process import path_for


def new_id():
    return 2**62 + secrets.randbits(60)


def context_request(body, **params):
    params = {"request_type": "context_only", "disagg_request_id": new_id(), **params}
    return {**body, "stream": False, "stream_options": None, "disaggregated_params": params}


def generation_request(body, context_reply, **changes):
    params = context_reply["choices"][0]["disaggregated_params"]
    params = {**params, "request_type": "generation_only", **changes}
    key = "prompt_token_ids" if "messages" in body else "prompt"
    return {**body, key: context_reply["prompt_token_ids"], "disaggregated_params": params}


def prefilled(context, body, **changes):
    """Run the context leg, and return the request for the generation leg."""
    return generation_request(body, context.ask(context_request(body)), **changes)


def concurrent_legs(context, body):
    """Both requests of a hand-off in the generation-first style."""
    id = new_id()
    (endpoint,) = context.http.get("/server_info").json()["disaggregated_params"][
        "ctx_info_endpoint"
    ]
    shared = {"disagg_request_id": id, "schedule_style": 1}
    params = {"request_type": "generation_only", "ctx_request_id": id, **shared}
    generation = {**body, "disaggregated_params": {**params, "ctx_info_endpoint": endpoint}}
    return context_request(body, **shared), generation


def chunks(response):
    assert response.status_code == 200, response.text
    assert response.headers["content-type"] == "text/event-stream"
    *events, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(event.removeprefix("data: ")) for event in events]


def text_of(choice):
    if "text" in choice:
        return choice["text"]
    return (choice.get("message") or choice["delta"])["content"]


def streamed_text(response, index=0):
    choices = [choice for chunk in chunks(response) for choice in chunk["choices"]]
    return "".join(text_of(choice) for choice in choices if choice["index"] == index)


def logprobs_of(choice):
    logprobs = choice["logprobs"]
    return logprobs.get("token_logprobs") or [entry["logprob"] for entry in logprobs["content"]]


@contextmanager
def abandoned(worker, body):
    """Send a request, and hang up on it when the block ends."""
    data = json.dumps(body).encode()
    head = f"POST {path_for(body)} HTTP/1.1\r\nhost: test\r\ncontent-length: {len(data)}\r\n\r\n"
    host, port = worker.address.split(":")
    with socket.create_connection((host, int(port))) as connection:
        connection.sendall(head.encode() + data)
        yield connection
