#!/bin/bash
# The base image has no pytest, so this writes a summary in its form.
echo "=========== short test summary info ==========="
source "$TEST_DIR/checks.sh"
for test in $(compgen -A function test_); do
    if "$test" 2>/dev/null; then echo "PASSED checks.sh::$test"; else echo "FAILED checks.sh::$test"; fi
done
