"""What a wrong use of Apex raises."""

from ripstop.errors import UsageError


class ApexError(UsageError, RuntimeError):
    """Scripts catch RuntimeError, which is what Apex raises."""
