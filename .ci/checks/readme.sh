#!/usr/bin/env bash
# The README's programs are the files that CI builds and runs, and its links' targets exist.
set -euo pipefail

quoted() {
    awk -v fence="\`\`\`$1" '$0 == "```" { on = 0 } on; $0 == fence { on = 1 }' README.md
}
diff <(quoted rust) <(tail -n +2 examples/hello.rs)
diff <(quoted c) <(tail -n +2 examples/c/hello.c)
cargo run --quiet --example hello

status=0
for page in README.md docs/*.md; do
    while read -r target; do
        [[ -e $(dirname "$page")/$target ]] || { echo "$page: no $target" >&2; status=1; }
    done < <(grep -oP '\]\(\K(?!https?:)[^)#]+' "$page")
done
exit $status
