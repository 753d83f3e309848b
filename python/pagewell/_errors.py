"""The exceptions of the package."""


class PagewellError(RuntimeError):
    """A call failed, and changed nothing that is live."""


class ConfigError(PagewellError, ValueError):
    """A configuration or an argument is wrong."""


class OutOfMemoryError(PagewellError, MemoryError):
    """There is no room. The message says where the bytes are, and what would help."""


class StateError(PagewellError):
    """The call is not allowed just now."""
