"""A real gRPC client for workers that `tests.worker.process` has started with `--grpc`."""

import os
from dataclasses import dataclass

# Or grpc would stop and restart its threads around every fork that a later test makes.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

import grpc
import pytest
from smg_grpc_proto import trtllm_service_pb2 as pb
from smg_grpc_proto import trtllm_service_pb2_grpc as services

SECONDS = 60
PROMPT = list(b"Once upon a time")


def request(prompt=PROMPT, *, sampling=None, output=None, **fields):
    """Greedy, streamed and of eight tokens, unless told otherwise."""
    defaults = {
        "tokenized": {"input_token_ids": prompt},
        "max_tokens": 8,
        "streaming": True,
        "sampling_config": {"temperature": 0} | (sampling or {}),
        "output_config": output,
    }
    return pb.GenerateRequest(**defaults | fields)


@dataclass
class Answer:
    chunks: list
    completes: list

    @property
    def complete(self):
        (only,) = self.completes
        return only

    @property
    def ids(self):
        return list(self.complete.output_token_ids)


class Client:
    def __init__(self, worker):
        self.worker = worker
        self.channel = grpc.insecure_channel(worker.address, [("grpc.enable_http_proxy", 0)])
        self.stub = services.TrtllmServiceStub(self.channel)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.channel.close()

    def call(self, name, **fields):
        method = pb.DESCRIPTOR.services_by_name["TrtllmService"].methods_by_name[name]
        message = method.input_type._concrete_class(**fields)
        answer = getattr(self.stub, name)(message, timeout=SECONDS)
        return list(answer) if method.server_streaming else answer

    def start(self, *args, metadata=None, **fields):
        return self.stub.Generate(request(*args, **fields), timeout=SECONDS, metadata=metadata)

    def ask(self, *args, **fields):
        """The answer, once it has been checked that the chunks add up to the results."""
        responses = list(self.start(*args, **fields))
        chunks = [response.chunk for response in responses if response.HasField("chunk")]
        completes = [response.complete for response in responses[len(chunks) :]]
        assert [complete.sequence_index for complete in completes] == [*range(len(completes))]
        assert len({response.request_id for response in responses}) == 1
        for complete in completes if fields.get("streaming", True) else ():
            own = [chunk for chunk in chunks if chunk.sequence_index == complete.sequence_index]
            assert [id for chunk in own for id in chunk.token_ids] == complete.output_token_ids
            assert [entry for chunk in own for entry in chunk.logprobs] == list(complete.logprobs)
            totals = [chunk.completion_tokens for chunk in own]
            assert totals == [*range(1, complete.completion_tokens + 1)]
        return Answer(chunks, completes)

    def refusal(self, *args, **fields):
        return failure(lambda: list(self.start(*args, **fields)))


def failure(action):
    """The name of the status that it fails with, and its details."""
    with pytest.raises(grpc.RpcError) as caught:
        action()
    return caught.value.code().name, caught.value.details()
