"""`coopkit audit`: list the labelled images that should be checked."""

import argparse
from collections import Counter

from coopkit.cli.brief import brief
from coopkit.cli.data_options import DATA_HELP, add_data_options, data_arguments
from coopkit.cli.importing import importing
from coopkit.cli.options import add_backbone_options, add_overwrite_option
from coopkit.outputs import check_output
from coopkit.utils.logs import log


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="coopkit audit",
        description="List likely wrong labels, strays, copies and leaks between splits, the most doubtful first.",
    )
    add = parser.add_argument
    add("images", metavar="DATA", help=DATA_HELP)
    add("-o", "--output", required=True, metavar="CSV", help="the file to write: path, label, suggested, reason")
    add("--preset", choices=("fast", "default"), help="fast uses one backbone; default adds a second where it helps")
    add_overwrite_option(parser)
    add_backbone_options(parser)
    add_data_options(parser)
    args = parser.parse_args(argv)
    check_output(args.output, args.overwrite)  # fail early, since importing torch takes seconds

    with importing():
        from coopkit.auditing import audit

    options = {"preset": args.preset, "backbone": args.backbone, "overwrite": args.overwrite}
    with brief(True):
        findings = audit(args.images, args.output, settings=dict(args.set), **options, **data_arguments(args))
    log.info("Wrote %d image(s) to %s, the most doubtful first", len(findings), args.output)
    for kind, count in Counter(finding.kind for finding in findings).items():
        log.info("  %6d  %s", count, kind)
    return 0
