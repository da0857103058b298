"""each_test.py [OPTION...] NAME...: runs rdma-core's tests, and prints `NAME OUTCOME` for each.

Each has a process of its own, since pyverbs can crash while it collects another test's objects.
"""

import importlib
import os
import sys
import unittest
from collections.abc import Iterator

OUTCOMES = ["ok", "skipped", "failed"]


def cases(suite: unittest.TestSuite) -> Iterator[unittest.TestCase]:
    for test in suite:
        if isinstance(test, unittest.TestSuite):
            yield from cases(test)
        else:
            yield test


def run(test: unittest.TestCase) -> str:
    if os.fork() == 0:
        result = unittest.TestResult()
        test.run(result)
        for _, text in result.errors + result.failures + result.skipped:
            print(test.id(), text, file=sys.stderr, flush=True)
        os._exit(len(result.skipped) > 0 if result.wasSuccessful() else 2)
    status = os.waitstatus_to_exitcode(os.wait()[1])
    return OUTCOMES[status] if status in range(len(OUTCOMES)) else "crashed"


sys.path.insert(0, "tests")
importlib.import_module("args_parser").parser.parse_args()
importlib.import_module("tests")
for case in cases(unittest.defaultTestLoader.loadTestsFromNames(sys.argv[1:])):
    print(case.id(), run(case), flush=True)
