"""A Responses request's tools as chat functions, and the way back for their calls."""

from typing import Literal, NamedTuple

from msgspec import Raw, Struct, ValidationError, json

from disagg_server.common.core.fields import NULL, Fields, encode
from disagg_server.proxy.endpoints.chat import function_tool, join_text, tool_fields
from disagg_server.proxy.endpoints.reading import decoder, is_string, string, unsupported

# A custom tool takes free text, which a chat model can give only as a function's argument.
_CUSTOM_PARAMETERS = Raw(
    b'{"type":"object","properties":{"input":{"type":"string"}},"required":["input"]}'
)
_MAX_NAMESPACE = 256  # it is repeated in the name of each member

_Mode = Literal["auto", "none", "required"]


class _Grammar(Struct, gc=False):
    syntax: str = ""
    definition: str = ""


class _Tool(Struct, gc=False):
    type: str
    name: str = ""
    description: Raw = NULL
    parameters: Raw = NULL
    strict: bool | None = None
    format: _Grammar | None = None
    tools: Raw = NULL  # a namespace's members


class _Choice(Struct, gc=False):
    type: str
    name: str = ""
    namespace: str | None = None
    mode: _Mode = "auto"
    tools: "list[_Choice]" = []  # of `allowed_tools`


class Origin(NamedTuple):
    """What the client calls one of the chat's functions."""

    name: str
    namespace: str | None = None
    custom: bool = False


_decode_tools = decoder(list[_Tool])
_decode_choice = decoder(_Choice)
_decode_mode = json.Decoder(_Mode).decode


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


class Tools:
    """The tools of one request. Those that OpenAI hosts, such as `web_search`, are dropped."""

    def __init__(self) -> None:
        self.served: list[Fields] = []  # as the response lists them
        self._functions: dict[str, Fields] = {}
        self._origins: dict[str, Origin] = {}
        self._mode: str = "auto"
        self._forced: str | None = None

    def add(self, tools: Raw) -> None:
        for tool in _decode_tools(tools):
            if tool.type == "namespace":
                if not 0 < len(tool.name) <= _MAX_NAMESPACE:
                    problem = f"a namespace needs a `name` of up to {_MAX_NAMESPACE} characters"
                    raise ValidationError(problem)
                for member in _decode_tools(tool.tools):
                    self._add(member, tool.name)
            elif not self._add(tool, None):
                continue
            self.served.append(_as_listed(tool))

    def choose(self, tool_choice: Raw) -> None:
        """Call once every tool has been added."""
        if is_string(tool_choice):
            self._mode = _decode_mode(tool_choice)
            return
        choice = _decode_choice(tool_choice)
        if choice.type in ("function", "custom"):
            self._mode, self._forced = "required", function_name(choice.name, choice.namespace)
        elif choice.type == "allowed_tools":
            allowed = {function_name(each.name, each.namespace) for each in choice.tools}
            self._functions = {name: f for name, f in self._functions.items() if name in allowed}
            self._mode = choice.mode
        else:
            raise unsupported("a choice", choice.type)

    def chat_fields(self) -> Fields:
        return tool_fields(self._functions, self._mode, self._forced)

    def origin(self, function: str) -> Origin:
        return self._origins.get(function) or Origin(function)

    def _add(self, tool: _Tool, namespace: str | None) -> bool:
        if tool.type not in ("function", "custom"):
            return False
        if not tool.name:
            raise ValidationError(f"a {tool.type} tool needs a `name`")
        name, custom = function_name(tool.name, namespace), tool.type == "custom"
        origin = Origin(tool.name, namespace, custom)
        if self._origins.setdefault(name, origin) != origin:
            raise ValidationError("two tools have the same name, counting `namespace__name`")
        self._functions[name] = (
            function_tool(name, _with_grammar(tool), _CUSTOM_PARAMETERS, None)
            if custom
            else function_tool(name, tool.description, tool.parameters, tool.strict)
        )
        return True


def _with_grammar(tool: _Tool) -> Raw:
    """A custom tool's grammar is shown to the model, and not enforced."""
    if tool.format is None or not tool.format.definition:
        return tool.description
    rule = f"`input` must follow this {tool.format.syntax} grammar:\n{tool.format.definition}"
    given = [] if tool.description == NULL else [string(tool.description, "description")]
    return join_text([*given, Raw(encode(rule))])


def _as_listed(tool: _Tool) -> Fields:
    listed: Fields = {"type": tool.type, "name": tool.name, "description": tool.description}
    if tool.type == "function":
        listed.update(parameters=tool.parameters, strict=tool.strict)
    elif tool.type == "namespace":
        listed["tools"] = tool.tools
    return listed
