"""Every refusal that the package makes."""


class BridgeError(Exception):
    """The base of all errors raised on purpose."""


class InvalidModelError(BridgeError):
    """The source is not a well-formed ONNX model."""


class UnsupportedError(BridgeError):
    """The model is well formed, but uses something that has no translation."""


class InputError(BridgeError, ValueError):
    """A call does not fit the model's signature."""


class NodeError(BridgeError, RuntimeError):
    """An operator failed while the model ran. The original exception is its cause."""


class ExportError(BridgeError):
    """A module cannot be written in the form that was asked for."""


RUN_FAILURES = (RuntimeError, ValueError, TypeError, LookupError, ArithmeticError)
"""What an operator may raise on inputs that do not fit it."""


def blame_node(error: Exception, node: object) -> None:
    """Raises a NodeError that names the node, if one is known. Otherwise raise `error` again."""
    if node is None or isinstance(error, NodeError):
        return
    if type(error).__module__ == "builtins":
        raise NodeError(f"Running {node} failed: {error}") from error
    # Callers catch these by type: running out of memory, or tracing that needs real data.
    error.add_note(f"While running {node}.")


def printable(text: str) -> str:
    """Spells out control characters, so that the text is one line and no terminal obeys it."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def brief(error: BaseException) -> str:
    """Another library's message, which may quote the file, as one short and inert line."""
    return printable(" ".join(str(error)[:300].split()))


def node_label(name: str, op_type: str, output: str) -> str:
    """Names a node in a message. Quoting keeps control characters from the file inert."""
    operator = op_type if op_type.isidentifier() else repr(op_type)
    if name:
        return f"node {name!r} ({operator})"
    return f"the {operator} node that makes {output!r}"
