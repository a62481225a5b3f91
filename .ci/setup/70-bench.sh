# Lints and type-checks the peers of the table of timings. They are not run here, so torch is not needed.
"$TOOLS/python/bin/ruff" check --no-cache --line-length 120 xtask/bench
"$TOOLS/python/bin/ruff" format --no-cache --line-length 120 --check xtask/bench
"$TOOLS/python/bin/mypy" --strict --ignore-missing-imports --cache-dir /dev/null xtask/bench
