"""wheelmill diff"""

import argparse

from wheelmill._cli.flags import SUBJECT_HELP
from wheelmill._cli.output import print_json
from wheelmill._profile.diff import diff_wheels
from wheelmill._wheel.read import read_subject


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD", help=SUBJECT_HELP)
    parser.add_argument("new", metavar="NEW", help="what would replace it")


def run(args: argparse.Namespace) -> bool:
    old, new = (read_subject(text, for_gate=False) for text in (args.old, args.new))
    changes = diff_wheels(old, new)
    is_ok = not any(change.breaking for change in changes)
    unread = [file for facts in (old, new) for file in facts.unread if file.is_library]
    if args.json:
        listed = [{"kind": c.kind, "breaking": c.breaking, "message": c.message} for c in changes]
        reasons = [{"path": file.path, "reason": file.reason} for file in unread]
        print_json({"ok": is_ok, "changes": listed, "unread": reasons})
        return is_ok
    print(f"old: {old.name}\nnew: {new.name}\n")
    for change in changes:
        print(f"{'breaks' if change.breaking else 'note':<8}{change.message}")
    for file in dict.fromkeys(unread):
        print(f"{'unread':<8}{file.path}: {file.reason}.")
    passed = "ok: nothing was found that stops a user of OLD from running NEW."
    print(passed if is_ok else "FAILED: some users of OLD cannot run NEW.")
    return is_ok
