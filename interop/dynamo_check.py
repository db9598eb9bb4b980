"""`scripts/interop dynamo`: Dynamo's real frontend and router, over our workers."""

import itertools
import json
import math
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import click

from benchmarks.envs import InstallError
from benchmarks.outcome import Json
from interop import matrix
from interop.dynamo_routing import check_load, check_migration, check_routing
from interop.dynamo_servers import MODEL, VERSION, Deployment, Server, install
from interop.namespace import confirm, require, run_isolated

_REFERENCE = Path(__file__).resolve().parent.parent / "tests/worker/reference.json"
_WHOLE = "whole"  # the model name of the worker that does both phases
_COLOURS = {"prompt": "The three primary colours are", "max_tokens": 20}
_ENDLESS = {"prompt": "Once upon a time", "max_tokens": 4000, "ignore_eos": True}


@click.command()
def dynamo() -> None:
    """Serve the real model through Dynamo's frontend, split and whole."""
    from disagg_server.worker.engines.cpu.download import fetch_model

    require(ip="iproute2")
    folder = Path(tempfile.mkdtemp(prefix="interop-dynamo-"))
    click.echo(f"Dynamo {VERSION}, {MODEL}; logs in {folder}")
    try:
        env = install()
    except InstallError as error:
        raise click.ClickException(str(error)) from error
    fetch_model(MODEL)  # now, because there is no way out of the namespace
    run_isolated(partial(_check, env, folder))


async def _check(env: Path, folder: Path) -> None:
    ports = itertools.count(9000)
    cases = json.loads(_REFERENCE.read_text(encoding="utf-8"))["cases"]
    with Deployment(env, folder / "fronts", ports) as deployment:
        expected = _other_fronts(deployment, cases)
        _without_etcd(deployment)
    with Deployment(env, folder / "serving", ports) as deployment:
        frontend = deployment.frontend("frontend")
        prefill, spare = (deployment.worker(f"prefill-{n}", "--task", "prefill") for n in (1, 2))
        decode = deployment.worker("decode", "--task", "decode")
        whole = deployment.worker(_WHOLE, "--model-name", _WHOLE, "--endpoint", "dynamo.whole.run")
        for worker in (prefill, spare, decode, whole):
            worker.until_serving()
        frontend.until_answering(MODEL, _WHOLE)
        _dead_prefill(frontend, spare)
        _greedy(frontend, prefill, decode, cases, expected)
        for model in (MODEL, _WHOLE):
            _options(frontend, model, cases["completion"])
        _one_token(frontend, prefill, decode)
        _cancelling(frontend, prefill, decode)
        _stopping(frontend, prefill, decode, whole)
    with Deployment(env, folder / "routing", ports) as deployment:
        frontend, workers = check_routing(deployment)
        check_load(deployment, frontend, workers)
        check_migration(frontend, workers)


def _other_fronts(deployment: Deployment, cases: Json) -> dict[str, str]:
    """The greedy text of each case, on which our HTTP and gRPC fronts must agree."""
    import grpc
    from smg_grpc_proto import trtllm_service_pb2 as pb
    from smg_grpc_proto import trtllm_service_pb2_grpc as stubs

    from disagg_server.common.tokenizer.load import load_tokenizer

    http, rpc = deployment.plain("http"), deployment.plain("grpc", "--grpc")
    http.until_serving()
    rpc.until_serving()
    tokenizer, texts = load_tokenizer(MODEL), {}
    with grpc.insecure_channel(f"127.0.0.1:{rpc.port}", [("grpc.enable_http_proxy", 0)]) as channel:
        for name, case in cases.items():
            texts[name] = http.choices(case["request"])[0][0]
            request = pb.GenerateRequest(
                request_id=name,
                tokenized={"input_token_ids": case["prompt_token_ids"]},
                sampling_config={"temperature": 0},
                max_tokens=case["request"]["max_tokens"],
            )
            *_, last = stubs.TrtllmServiceStub(channel).Generate(request)
            found = tokenizer.decode(last.complete.output_token_ids, skip_special_tokens=True)
            same = found == texts[name] == case["text"]
            confirm(same, f"{name}: HTTP, gRPC and transformers agree", (found, texts[name]))
    return texts


def _without_etcd(deployment: Deployment) -> None:
    worker = deployment.worker("alone", "--engine", "sim", discovery="etcd")
    worker.until(lambda: "Joining Dynamo" in worker.log.read_text(), "it looks for etcd")
    ending = worker.stop(signal.SIGINT)
    confirm(ending.startswith("ended with signal 2"), "Ctrl-C ends the wait for etcd", ending)


def _greedy(
    frontend: Server, prefill: Server, decode: Server, cases: Json, expected: dict[str, str]
) -> None:
    for name, case in cases.items():
        with prefill.counting() as there, decode.counting() as here:
            answers = [
                frontend.choices(case["request"] | {"model": model, "stream": stream})[0]
                for model in (MODEL, _WHOLE)
                for stream in (False, True)
            ]
        wanted = (expected[name], [case["finish_reason"]])
        confirm(
            answers == [wanted] * 4,
            f"{name}: so does Dynamo, split and whole, streamed and not",
            answers,
        )
        length = 2 * len(case["prompt_token_ids"])
        confirm(
            there["prompt_tokens_computed"] + there["prompt_tokens_cached"] == length
            and (here["prompt_tokens_received"], here["prompt_tokens_computed"]) == (length, 0),
            f"{name}: prefill had the prompt, and decode computed none of it",
            (there, here),
        )


def _options(frontend: Server, model: str, case: Json) -> None:
    how, ask = "whole" if model == _WHOLE else "split", _COLOURS | {"model": model}
    for stream in (False, True):
        for stop in (" which", " the"):  # the second is the first token
            found = frontend.choices(ask | {"stop": [stop], "stream": stream})
            wanted = [(case["text"].partition(stop)[0], ["stop"])]
            confirm(found == wanted, f"{how}, stream={stream}: it stops at {stop!r}", found)
        sampled = ask | {"temperature": 1, "max_tokens": 6, "stream": stream}
        found = frontend.choices(sampled | {"n": 3, "seed": 7})
        alone = [frontend.choices(sampled | {"seed": seed})[0] for seed in (7, 8, 9)]
        distinct = len({text for text, _ in found}) == 3
        confirm(found == alone and distinct, f"{how}, stream={stream}: n=3 gives three", found)

    reply = frontend.post(ask | {"logprobs": 1, "max_tokens": 3}).json()
    scores = zip(
        reply["choices"][0]["logprobs"]["token_logprobs"], case["logprobs"][:3], strict=True
    )
    close = all(math.isclose(*pair, abs_tol=0.01) for pair in scores)
    confirm(close, f"{how}: logprobs are those of transformers", reply)
    chat = {"model": model, "messages": [{"role": "user", "content": "Say hi."}]}
    usage = frontend.post(chat | {"min_tokens": 15, "max_tokens": 15}).json()["usage"]
    confirm(usage["completion_tokens"] == 15, f"{how}: min_tokens holds back EOS", usage)
    reply = frontend.post(chat | matrix.KINDS["JSON schema"] | {"temperature": 0}).json()
    city = reply["choices"][0]["message"]["content"]
    follows = city in ('{"city": "Paris"}', '{"city": "Rome"}')
    confirm(follows, f"{how}: an answer follows its JSON schema", reply)
    refusal = frontend.post(chat | {"response_format": matrix.BAD_SCHEMA})
    confirm(
        refusal.status_code == 400 and "guided decoding failed" in refusal.text,
        f"{how}: a client reads why its request is refused",
        refusal.text,
    )


def _one_token(frontend: Server, prefill: Server, decode: Server) -> None:
    with decode.counting() as here:
        found = frontend.choices(_COLOURS | {"max_tokens": 1, "stream": True})
        prefill.until_idle()
    confirm(
        found == [(" the", ["length"])] and here["tokens_generated"] == 0,
        "max_tokens=1 is answered by prefill, and leaves no KV cache held",
        (found, here),
    )


def _cancelling(frontend: Server, prefill: Server, decode: Server) -> None:
    with decode.counting() as here:
        with frontend.streaming(_ENDLESS) as events:
            list(itertools.islice(events, 10))
        decode.until_idle()
    generated = here["tokens_generated"]
    confirm(
        9 <= generated < 1000, f"a client that leaves aborts decode, at {generated} of 4000 tokens"
    )

    with prefill.counting() as there:
        with frontend.streaming({"prompt": list(range(100, 8100)), "max_tokens": 5}):
            prefill.until(lambda: prefill.stats()["requests_running"], "it computes")
        prefill.until_idle()
    computed = there["prompt_tokens_computed"]
    confirm(computed < 8000, f"a client that leaves aborts prefill, at {computed} of 8000 tokens")
    decode.until_idle()
    confirm(prefill.stats()["handoffs_expired"] == 0, "no hand-off was left to expire")


def _dead_prefill(frontend: Server, doomed: Server) -> None:
    """One of two prefill workers is killed at work. It stays listed for some seconds more."""
    asks = [{"prompt": list(range(start, start + 600)), "max_tokens": 3} for start in (200, 900)]
    with ThreadPoolExecutor() as pool:
        answers = pool.map(frontend.choices, asks)  # in turn, so one for each
        doomed.until(lambda: doomed.stats()["requests_running"], "it computes")
        doomed.stop(signal.SIGKILL)
        found = list(answers)
    again = [frontend.choices(ask) for ask in asks]
    confirm(found == again, "a prefill worker's death costs no request, then or after", found)


def _stopping(frontend: Server, prefill: Server, decode: Server, whole: Server) -> None:
    endings = [prefill.stop(signal.SIGTERM)]
    status = frontend.post(_COLOURS).status_code
    confirm(status == 503, "with no prefill worker left, a request gets 503", status)
    with frontend.streaming(_COLOURS | {"model": _WHOLE, "max_tokens": 5}) as events:
        next(events)
        endings += [whole.stop(signal.SIGTERM), decode.stop(signal.SIGINT)]
        last = list(events)[-1]
    confirm(last["choices"][0]["finish_reason"] == "length", "a stream outlasts SIGTERM", last)
    clean = all(ending.startswith("ended with status 0") for ending in endings)
    confirm(clean, "SIGINT and SIGTERM end a worker cleanly", endings)
