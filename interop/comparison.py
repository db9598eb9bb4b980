"""Compares the proxy's answers with those of one plain server of the same engine."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NoReturn

import click
import httpx

from benchmarks.outcome import Json, Outcome
from interop import matrix
from interop.cutter import Cutter
from interop.servers import Server

kind_option = click.option(
    "--kind",
    "kinds",
    multiple=True,
    type=click.Choice(list(matrix.KINDS)),
    metavar="NAME",
    help="Only these kinds of request.",
)

# The kinds of request whose streams every engine's dialect can resume.
RESUMABLE = (
    *("completion", "token prompt", "non-ASCII", "chat", "content parts", "ignore_eos", "echo"),
    *("logprobs", "chat logprobs", "list of prompts", "usage in every chunk", "no usage"),
)


class Comparison:
    """Sends requests to a proxy and to the plain server, and tallies what passed and failed.

    `refused` and `unproven` hold names as `matrix.name` gives them. The engine must refuse the
    requests in `refused` and those of `matrix.INVALID`, and no other. It answers the requests
    in `unproven` without their `matrix.EVIDENCE`.
    """

    def __init__(
        self,
        http: httpx.Client,
        plain_url: str,
        *,
        refused: Collection[str] = (),
        unproven: Collection[str] = (),
    ) -> None:
        self.passed = 0
        self.problems: list[str] = []
        self._http = http
        self._plain_url = plain_url
        self._refused = refused
        self._unproven = unproven

    def expect(self, condition: bool, problem: str) -> bool:
        self.passed += condition
        if not condition:
            self.problems.append(problem)
            click.echo(f"FAILED {problem}", err=True)  # at once too, since a run is long
        return condition

    def table(self, kinds: Sequence[str], model: str, cell: Callable[[str, Json], str]) -> None:
        """Print the matrix. `cell` sends one request of a kind, and says how it went."""
        click.echo("\n| Kind | Unstreamed | Streamed |\n|---|---|---|")
        for kind in kinds or matrix.KINDS:
            cells = [cell(kind, body) for body in matrix.forms(kind, model)]
            click.echo(f"| {kind} | {' | '.join(cells)} |")

    def answer(self, proxy_url: str, kind: str, body: Json) -> Outcome | None:
        """The proxy's answer, or None if it fails the comparison."""
        name = matrix.name(kind, body)
        wanted = matrix.ask(self._http, self._plain_url, body)
        got = matrix.ask(self._http, proxy_url, body)
        if got != wanted:
            problem = f"the answers differ\n  proxy {got}\n  plain {wanted}"
        else:
            problem = self._why_no_proof(kind, name, got)
        return got if self.expect(not problem, f"{name}: {problem}") else None

    def cut_streams(
        self,
        proxy: Server,
        cutter: Cutter,
        cases: Mapping[str, Json],
        after: int = 4,
        *,
        split: bool = True,
    ) -> None:
        """Break each stream after so many events. `proxy` reaches generation through `cutter`.

        If it is not `split`, the cut loses the count of cached tokens, so that is not compared.
        """
        same = 0
        for name, body in cases.items():
            wanted = matrix.ask(self._http, self._plain_url, body)
            before = proxy.cluster_info()["resumed_streams"]
            cutter.events_left = after
            got = matrix.ask(self._http, proxy.url, body)
            cutter.events_left = None
            if not split and got.usage and wanted.usage:
                got.usage = (*got.usage[:3], wanted.usage[3])
            resumed = proxy.cluster_info()["resumed_streams"] - before
            same += self.expect(
                got == wanted and _answered(got) and resumed == 1,
                f"{name}, cut after {after} ({resumed} resumed):\n  proxy {got}\n  plain {wanted}",
            )
        click.echo(f"Cut after {after} events, and read as undisturbed: {same} of {len(cases)}")

    def finish(self) -> NoReturn:
        for problem in self.problems:
            click.echo(f"FAILED {problem}")
        click.echo(f"{self.passed} passed, {len(self.problems)} failed")
        raise SystemExit(bool(self.problems))

    def _why_no_proof(self, kind: str, name: str, both: Outcome) -> str:
        """Why two equal answers prove nothing, or "" if they do."""
        if kind in matrix.INVALID or name in self._refused:
            refused = both.error is not None and both.status < 500
            return "" if refused else f"both servers should refuse it, and gave {both}"
        if not _answered(both):
            return f"neither server answered it: {both}"
        evidence = matrix.EVIDENCE.get(kind)
        if evidence and name not in self._unproven and not getattr(both.choices[0], evidence):
            return f"no {evidence} in {both}"
        return ""


def streams(kinds: Iterable[str], model: str, **extra: object) -> dict[str, Json]:
    """Cases for `Comparison.cut_streams`: each kind's stream, long enough to cut, plus `extra`."""
    suffix = f" with {extra}" if extra else ""
    return {
        kind + suffix: list(matrix.forms(kind, model))[1] | {"max_tokens": 12} | extra
        for kind in kinds
    }


def _answered(outcome: Outcome) -> bool:
    return outcome.status == 200 and outcome.error is None and bool(outcome.choices)
