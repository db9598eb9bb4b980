"""An edit keeps the form that the arguments had, to the byte."""

import json
import textwrap
from pathlib import Path

import pytest
import yaml

from disagg_server.planner.manifest import Manifest, ManifestError, Parallelism, nodes
from tests.planner.manifest.build import HEAD, container_text, with_container

FILES = sorted((Path(__file__).parent / "files").glob("*.yaml"))
RUN = "python3 -m dynamo.sglang"
TEP = Parallelism("tep", 4)  # sets --tp and --ep-size, and removes --dp

# What is in «old→new» is all that may change.
FORMS = {
    "list": """\
        command: [python3, -m, dynamo.sglang]
        args:
        - --tp-size   # the size
        - '«2→4»'
        «- --dp
        - '2'
        →»# - --old
        - --trust-remote-code  # needed«→
        - --ep-size
        - '4'»
        """,
    "flow": """\
        args: [ python3, -m, dynamo.sglang, «--dp, "2", →»--tp=«2→4»«→, --ep-size, "4"» ]
        """,
    "flow on lines": """\
        args: [
          "python3", "-m", "dynamo.sglang",  # the engine
          "--ep", "«1→4»",
        «  "--dp", "2",
        →»  "--tp=«1→4»",
        ]
        """,
    "in command, abbreviated": """\
        command: [python3, -m, dynamo.sglang, --tensor-par, "«2→4»"«, --data-p, "2"→»]
        args: [--expert-parallel=«2→4»]
        """,
    "a flag and its value in one item": """\
        command: [python3, -m, dynamo.sglang]
        args:
          - --tp «2→4»«
          - --dp 2→ --ep-size 4»
        """,
    "no value in last place": f"""\
        args: ["{RUN} --ep «1→4» --tp«→ 4»"]
        """,
    "repeats": f"""\
        args: ["{RUN}« --tp 1 --dp 2→» --ep «1→4» --tp-size=«2→4»« --dp=4→»"]
        """,
    "operators": f"""\
        args:
          - cd /x && {RUN} --tp «$N→4»«→ --ep-size 4» >log 2>&1; echo --dp 3
        """,
    "a redirection among the flags": f"""\
        args:
          - {RUN} 2>err« --dp 2→» --tp '«2→4»'«→ --ep-size 4» > >(tee -a log) &
        """,
    "continuations": f"""\
        command: [bash, -o, pipefail, -c]
        args:
          - |+  # a script
            {RUN} \\
                «--dp 2 →»--tp "«${{TP:-2}}→4»" \\
                --chat-template "a b"«→ \\
                --ep-size 4»  # --dp 3

        """,
    "the last line goes": f"""\
        args:
          - |
            {RUN} --tp «2→4» --ep «2→4»« \\
              --dp 2→»
            echo done
        """,
    "folded": f"""\
        args:
          - >
            {RUN}«
            --dp 2→»
            --tp «2→4»«→
            --ep-size 4»
        """,
    "plain on two lines": f"""\
        args:
        - {RUN} --model-path $MODEL
          --tp «1→4» --x '{{"endpoint":"tcp://*:5557"}}'«→
          --ep-size 4»
        """,
    "single quotes": f"""\
        args:
          - '{RUN} --x ''{{"a": 1}}'' --ep «2→4»
            --y $(Y) --tp «2→4»'
        """,
    "escapes": f"""\
        args:
          - "a=(\\n  --tp \\"«2→4»\\"«\\n  --dp\\
            \\ 2→»\\n)\\n{RUN} \\"${{a[@]}}\\"«→ --ep-size 4»\\n"
        """,
    "a branch for each node": f"""\
        args:
          - |
            python3 -m dynamo.sglang.utils.clear_namespace
            cat <<EOF
            don't run {RUN} --tp 2
            EOF
            if [ "$RANK" = 0 ]; then {RUN} --tp «2→4»«→ --ep-size 4»
            else {RUN}« --dp 2→» --tp «2→4»«→ --ep-size 4»; fi
        """,
    "passed through a script": f"""\
        command: [sh, -c, 'exec {RUN} --tp «2→4» "$@"', --]
        args: [«--dp, "2", →»--x«→, --ep-size, "4"»]
        """,
    "flags in a variable": f"""\
        env: [{{name: MORE, value: --tp 2 --ep 4}}]
        args: ["{RUN} $MORE«→ --tp 4»"]
        """,
    "the script in command": f"""\
        command: [/bin/sh, -c, {RUN} --tp «2→4»«→ --ep-size 4»]
        """,
}


def sides(marked):
    text = textwrap.dedent(marked)
    pieces = [piece.split("→") for piece in text.replace("»", "«").split("«")]
    return ("".join(piece[side] for piece in pieces) for side in (0, -1))


@pytest.mark.parametrize("form", FORMS)
def test_only_the_edit_changes(form):
    before, after = sides(FORMS[form])
    result = Manifest(with_container(before)).with_parallelism(TEP)
    assert container_text(result) == after
    assert result.with_parallelism(TEP) == result


@pytest.mark.slow
@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_every_spelling_of_a_file_gets_the_same_edit(path, monkeypatch):
    def edited(text):
        return Manifest(text).for_profiling("prefill", Parallelism("dep", 16), gpus_per_node=8).text

    text = path.read_text()
    expected = edited(text)
    assert edited("\ufeff" + text.replace("\n", "\r\n")) == "\ufeff" + expected.replace(
        "\n", "\r\n"
    )
    documents = list(yaml.safe_load_all(text))
    for style in ({"default_flow_style": True}, {"indent": 4, "width": 30}):
        dumped = yaml.dump_all(documents, **style)
        assert list(yaml.safe_load_all(edited(dumped))) == list(yaml.safe_load_all(expected))
    as_json = json.dumps({"kind": "List", "items": documents}, indent=2)
    assert json.loads(edited(as_json))["items"] == list(yaml.safe_load_all(expected))
    monkeypatch.setattr(nodes, "_LOADER", yaml.SafeLoader)  # PyYAML built without libyaml
    assert edited(text) == expected


def test_an_alias_is_written_out_only_where_it_would_change_another_service():
    before, after = sides("""\
        spec:
          services:
            prefill:
              resources: &size
                limits:
                  gpu: "«1→4»"  # whole
              extraPodSpec:
                tolerations: &anywhere [{operator: Exists}]
                mainContainer: {args: [python3, -m, dynamo.vllm«→, --tensor-parallel-size, "4"»]}
            decode:
              resources:« *size→»  # the same«→
                limits:
                  gpu: "1"»
              extraPodSpec:
                tolerations: *anywhere
                mainContainer: {args: [python3, -m, dynamo.vllm]}
        """)
    result = Manifest(HEAD + before).with_parallelism(Parallelism("tp", 4), role="prefill")
    assert result.text == HEAD + after


@pytest.mark.parametrize(
    ("container", "message"),
    [
        (f'env: [{{name: X, value: --dp 2}}]\nargs: ["{RUN} $X"]', r"w: --dp .* comes from \$X"),
        (f'args: ["{RUN} \'oops"]', "w: A shell script has a ' that is never closed"),
        (f"args: {RUN}", "w: A container's args must be a list"),
        ("image: sglang\ncommand: [/start.sh]", "w: no command .* starts dynamo.sglang"),
    ],
)
def test_what_cannot_be_edited_is_an_error(container, message):
    with pytest.raises(ManifestError, match=message):
        Manifest(with_container(container)).with_parallelism(TEP)
