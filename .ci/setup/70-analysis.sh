# A browser for the routing report, and NumPy for the routing trace. The fixtures' part has made the environment.
apt_install chromium
"$TOOLS/python/bin/python" -c "import numpy" 2>/dev/null || "$TOOLS/python/bin/pip" install --quiet numpy
export MOE_TEST_NUMPY_PYTHON="$TOOLS/python/bin/python"
"$TOOLS/python/bin/mypy" --strict --ignore-missing-imports --cache-dir /dev/null fixtures/routing/make_routing.py
