"""`thinwire doctor`."""

from pathlib import Path

from thinwire.cli.reporting import parser_for, show
from thinwire.diagnose.causes import NO_FAILURE
from thinwire.diagnose.doctor.examination import examine


def main(arguments: list[str]) -> int:
    parser = parser_for(
        "doctor", "Check for what would break a job. It works when torch is broken."
    )
    parser.add_argument(
        "script", nargs="?", type=Path, metavar="SCRIPT", help="read, and never run"
    )
    parser.add_argument(
        "--python", metavar="PATH", help="another environment's Python, 3.6 or later"
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=15,
        metavar="SECONDS",
        help="when a trial counts as hung (default: 15)",
    )
    options = parser.parse_args(arguments)
    if not 0 < options.timeout <= 3600:
        parser.error("--timeout must be above 0, and at most 3600")
    diagnosis = examine(options.script, options.python, options.timeout)
    show(diagnosis, as_json=options.json)
    return 0 if diagnosis.cause == NO_FAILURE else 1
