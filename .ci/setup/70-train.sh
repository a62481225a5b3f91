# Lints and type-checks the training baselines. They are not run here, so torch is not needed.
"$TOOLS/python/bin/ruff" check --no-cache --line-length 120 moe-train/scripts
"$TOOLS/python/bin/ruff" format --no-cache --line-length 120 --check moe-train/scripts
"$TOOLS/python/bin/mypy" --strict --ignore-missing-imports --cache-dir /dev/null moe-train/scripts fixtures/adapters
