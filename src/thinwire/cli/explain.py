"""`thinwire explain`."""

from thinwire.cli.reporting import parser_for, show
from thinwire.diagnose.explain import explain


def main(arguments: list[str]) -> int:
    parser = parser_for("explain", "Name the root cause in the log of any PyTorch job.")
    parser.add_argument(
        "source", metavar="LOG|-|RUN_DIR", help="a log, standard input, or a folder"
    )
    options = parser.parse_args(arguments)
    show(explain(options.source), as_json=options.json)
    return 0
