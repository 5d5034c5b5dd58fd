"""What a trainer shows its user, in the manner of thinwire's own commands."""

from thinwire.basics.progress_bar import progress_bar
from thinwire.diagnose.secrets import redact
from thinwire.terminal import in_bytes, plain, say, table

__all__ = ["in_bytes", "plain", "progress_bar", "redact", "say", "table"]
